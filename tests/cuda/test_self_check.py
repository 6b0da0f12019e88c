"""The CUDA kernels are compared with PyTorch before they answer, and give way to it if they differ."""

from unittest import mock

import pytest
import torch

from foveal import LLM, ConfigError
from foveal.ops.cuda import self_check
from foveal.ops.cuda.graphs import Graphs
from foveal.ops.selection import select_backend
from foveal.ops.torch_backend import TorchBackend
from tests.support.engines import greedy, runner_of


@pytest.fixture(autouse=True)
def _triton(monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "triton")


def only(monkeypatch, name):
    """The interpreter takes seconds for all of them."""
    monkeypatch.setattr(self_check, "_KERNELS", {name: self_check._KERNELS[name]})


@pytest.mark.parametrize("name", ["norms", pytest.param(None, marks=pytest.mark.slow)])
def test_sound_kernels_pass_in_silence(device, monkeypatch, caplog, name):
    if name:
        only(monkeypatch, name)
    assert select_backend(device, "float16", "int8").name == "triton"
    assert not caplog.messages


def test_the_rounding_of_bfloat16_takes_under_half_of_the_bound(monkeypatch):
    monkeypatch.setattr(self_check, "_ROUNDINGS", self_check._ROUNDINGS / 2)
    assert self_check.fault_of(TorchBackend("cpu", torch.bfloat16)) is None


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("rowwise.norm", "norms"),
        ("rowwise.finish", "linear layers"),
        ("rowwise.rotate", "a tower's attention"),
        ("backend.attend_within", "a tower's attention"),
        pytest.param("rowwise.rotate_and_cache", "a decoder's attention", marks=pytest.mark.slow),
        pytest.param("backend.attend", "a decoder's attention", marks=pytest.mark.slow),
    ],
)
def test_one_wrong_row_of_any_kernel_is_found(device, monkeypatch, caplog, kernel, name):
    module = pytest.importorskip(f"foveal.ops.cuda.{kernel.partition('.')[0]}")
    sound = getattr(module, function := kernel.partition(".")[2])

    def wrong(*arguments):
        result = sound(*arguments)
        result[1] *= -1
        return result

    only(monkeypatch, name)
    monkeypatch.setattr(module, function, wrong)
    assert select_backend(device, "auto").name == "torch"
    assert caplog.messages == [
        f"The CUDA kernels for {name} give wrong results here, so the slower torch back end stands in."
    ]


def test_a_graph_that_replays_nothing_is_found(device, monkeypatch):
    only(monkeypatch, "a tower's attention")
    monkeypatch.setattr(Graphs, "_record", lambda *_: lambda: None)
    assert select_backend(device, "auto").name == "torch"


@pytest.mark.parametrize(
    "fault", [{"return_value": torch.tensor(torch.nan)}, {"side_effect": OSError("no ptxas")}]
)
def test_the_answer_is_then_pytorchs(device, tiny_llama, monkeypatch, caplog, fault):
    with mock.patch("foveal.ops.cuda.rowwise.norm", **fault):
        llm = LLM(tiny_llama)
        [output] = llm.generate("Hi", greedy())
    assert runner_of(llm)._ops.name == "torch"
    assert "The CUDA kernels for norms" in caplog.text
    monkeypatch.setenv("FOVEAL_BACKEND", "torch")
    assert output.outputs[0].logprobs == LLM(tiny_llama).generate("Hi", greedy())[0].outputs[0].logprobs


def test_a_kernel_that_takes_the_device_down_names_the_way_round(device):
    illegal = RuntimeError("CUDA error: an illegal memory access was encountered")
    with (
        mock.patch("foveal.ops.cuda.rowwise.norm", side_effect=illegal),
        mock.patch.object(TorchBackend, "synchronize", side_effect=illegal),
        pytest.raises(ConfigError, match=r"illegal memory access.*FOVEAL_BACKEND=torch"),
    ):
        select_backend(device, "auto")
