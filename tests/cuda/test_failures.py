"""A device that has failed takes the engine out of service, and a capture that fails falls back."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from foveal import EngineError
from foveal.core.step import Step, StepResult
from foveal.distributed.rank import Rank
from foveal.distributed.rpc import AdapterChanges, Order
from foveal.ops.cuda.graphs import Graphs
from foveal.ops.cuda.transfers import Download
from foveal.ops.torch_backend import TorchBackend
from tests.cuda.models import model_on, units_of
from tests.support.devices import ON_GPU, cuda_backend
from tests.support.engines import greedy, noise, runner_of, user

ILLEGAL = RuntimeError("CUDA error: an illegal memory access was encountered\nAnd much advice.")
PICTURE = {"image": noise(), "do_image_splitting": False}


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("where", "ask"),
    [
        ((TorchBackend, "take_rows"), lambda llm: llm.generate("Hi", greedy(2))),
        ((TorchBackend, "take_rows"), lambda llm: llm.chat(user(PICTURE), greedy(2))),
        ((TorchBackend, "take_rows"), lambda llm: llm.image_embeds(noise())),
        ((Download, "wait"), lambda llm: llm.generate("Hi", greedy(2))),
    ],
    ids=["decoding", "encoding", "outside a step", "waiting"],
)
def test_a_failed_device_stops_the_engine(cuda_llm, folder_of, where, ask):
    llm = cuda_llm(folder_of("idefics3"))
    executor = llm._engine._core.executor
    with (
        mock.patch.object(*where, side_effect=ILLEGAL),
        mock.patch.object(TorchBackend, "synchronize", side_effect=ILLEGAL),
        pytest.raises(EngineError, match=r"its device failed \(CUDA error: .* encountered\)"),
    ):
        ask(llm)
    assert "its device failed" in executor.health_error()
    with pytest.raises(EngineError, match="Restart the process"):
        llm.generate("Hi", greedy(1))
    llm.close()


def test_a_failure_that_the_device_survives_leaves_it_in_service(cuda_llm, tiny_llama):
    llm = cuda_llm(tiny_llama)
    with (
        mock.patch.object(TorchBackend, "take_rows", side_effect=torch.OutOfMemoryError("out of memory")),
        pytest.raises(EngineError, match="out of memory"),
    ):
        llm.generate("Hi", greedy(1))
    assert llm._engine._core.executor.health_error() is None
    assert len(llm.generate("Hi", greedy(1))[0].outputs[0].token_ids) == 1


def test_a_rank_whose_device_has_failed_fails_as_a_whole():
    rank = Rank()
    rank._runner, rank._loaded = mock.MagicMock(), mock.Mock()
    rank._runner.execute.return_value = StepResult(failed_sequences={0: "Generation failed"})
    rank._loaded.backend.synchronize.side_effect = ILLEGAL
    with pytest.raises(RuntimeError, match="illegal memory access"):
        rank.execute(Order(Step(), AdapterChanges()))


def test_a_tower_and_its_graphs_go_without_the_collector(device, folder_of, family, no_collection):
    model = model_on(cuda_backend(device), folder_of(family))
    if device == "cuda":
        model.encode(units_of(folder_of(family), 1))
    held = weakref.ref(model.encode), weakref.ref(model.encode._captured._graphs)
    del model
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("device", [ON_GPU])
def test_closing_gives_the_memory_back(cuda_llm, folder_of, no_collection):
    def reserved_after_an_engine():
        with cuda_llm(folder_of("qwen3-vl"), kv_cache_memory_bytes=1 << 28) as llm:
            llm.chat(user(noise(), "What?"), greedy(2))
            assert torch.cuda.memory_reserved() > 1 << 28
        return torch.cuda.memory_reserved()

    first = reserved_after_an_engine()  # which leaves cuBLAS's workspaces
    assert reserved_after_an_engine() <= first


@pytest.fixture
def pretended(monkeypatch):
    """torch.cuda, whose capture leaves its own stream in place when it ends in an error."""
    cuda = mock.Mock(streams=["default"], device=nullcontext, error=None)

    @contextmanager
    def stream(own):
        depth = len(cuda.streams)
        cuda.streams.append(own)
        try:
            yield
        finally:
            del cuda.streams[depth:]

    @contextmanager
    def graph(graph, pool, own, mode):
        cuda.streams.append(own)
        yield
        if cuda.error:
            raise cuda.error
        cuda.streams.pop()

    cuda.stream, cuda.graph = stream, graph
    monkeypatch.setattr("foveal.ops.cuda.graphs.torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr("foveal.ops.cuda.graphs._capture_stream", lambda _: "capture")
    return cuda


def test_nothing_is_collected_during_a_capture(pretended):
    collecting = []
    Graphs(torch.device("cuda")).run(1, lambda: collecting.append(gc.isenabled()))
    assert (collecting, gc.isenabled()) == ([True, False], True)


def test_a_failed_capture_restores_the_stream_and_runs_eagerly(pretended, caplog):
    graphs, streams = Graphs(torch.device("cuda")), []
    pretended.error = RuntimeError("operation failed due to a previous error during capture")
    for _ in range(3):
        graphs.run(1, lambda: streams.append(pretended.streams[-1]))
    assert streams == ["default", "capture", "default", "default"]
    assert gc.isenabled()
    assert caplog.text.count("could not be captured, so its steps run eagerly: operation failed") == 1


@pytest.mark.parametrize("device", [ON_GPU])
def test_a_tower_that_waits_for_the_device_still_answers(cuda_llm, folder_of, caplog):
    folder, messages = folder_of("idefics3"), user(noise(seed=3))
    take_rows, stream = TorchBackend.take_rows, torch.cuda.current_stream()

    def waiting(ops, x, rows):
        return take_rows(ops, x, rows.cpu() if len(rows) >= 256 else rows)  # which no capture allows

    with mock.patch.object(TorchBackend, "take_rows", waiting):
        llm = cuda_llm(folder)
        [output] = llm.chat(messages, greedy(2))
    assert "could not be captured" in caplog.text
    assert torch.cuda.current_stream() == stream
    assert torch.rand(1, device="cuda") < 1  # the generator has left the capture too
    assert runner_of(llm)._ops.name == "triton"
    llm.close()
    caplog.clear()
    [expected] = cuda_llm(folder).chat(messages, greedy(2))
    assert not caplog.messages
    assert output.outputs[0].cumulative_logprob == expected.outputs[0].cumulative_logprob
