"""On tensors that have only shapes, code can neither wait for the device nor branch on its data."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foveal import SamplingParams
from foveal.core.step import Chunk, Sampling, SamplingMetadata, Step
from foveal.ops.cuda import graphs
from foveal.worker import cuda_runner
from tests.cuda.models import model_on, units_of
from tests.support.devices import cuda_backend, interpreted

pytestmark = interpreted


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """A kernel's arguments are kept in place of running it."""
    from triton.runtime.interpreter import InterpretedFunction

    given = []
    monkeypatch.setattr(InterpretedFunction, "run", lambda _, *arguments, **options: given.append(arguments))
    return given


class Crossings(TorchDispatchMode):
    """Lists the ops that have tensors on both sides."""

    def __init__(self):
        super().__init__()
        self.ops, self.host_ops = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sides = {x.is_cpu for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)}
        self.ops += [op] * (len(sides) == 2)
        self.host_ops += [op] * (True in sides)
        return result


def step_of_every_kind(vocab_size):
    options = [
        {"temperature": 0, "logprobs": 3, "logit_bias": {1: 2}, "min_tokens": 9},
        {"top_p": 0.5, "top_k": 7, "repetition_penalty": 1.1, "presence_penalty": 1},
        {"min_p": 0.1, "allowed_token_ids": [1, 2]},
    ]
    chunks = []
    for index, each in enumerate(options):
        sampling = Sampling(SamplingParams(**each), 0, frozenset([5]), keeps_states=True)
        draw = SamplingMetadata(
            sampling, None, 2, 1 + (index == 1), b"\xff" * vocab_size, is_ahead=index == 1
        )
        chunks.append(Chunk(index, 2 + draw.is_ahead, [3], np.full((3, 1), 2), [index], (), draw))
    return Step(chunks=chunks)


def test_captured_functions_touch_nothing_on_the_host(folder_of, family, launches, monkeypatch):
    monkeypatch.setattr(cuda_runner, "Download", mock.Mock())
    ops, works = cuda_backend("meta"), []
    monkeypatch.setattr(graphs.Graphs, "_record", lambda _, work: works.append(work))
    model = model_on(ops, folder_of(family))
    model.encode(units_of(folder_of(family), 3))
    cuda_runner.CudaRunner(model, ops, 4, {}, None).launch(
        step_of_every_kind(model.decoder.config.vocab_size)
    )
    assert len(works) == 2
    for work in works:
        launches.clear()
        with Crossings() as seen:
            work()
        assert seen.host_ops == []
        assert {x.device.type for x in tree_leaves(launches) if isinstance(x, torch.Tensor)} == {"meta"}


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_step_has_one_copy_each_way(folder_of, quantization, monkeypatch):
    monkeypatch.setattr(cuda_runner, "Download", download := mock.Mock())
    ops = cuda_backend("meta", quantization)
    model = model_on(ops, folder_of("qwen3-vl"))
    runner, step = (
        cuda_runner.CudaRunner(model, ops, 4, {}, None),
        step_of_every_kind(model.decoder.config.vocab_size),
    )
    runner.launch(step)  # which moves the rotary table
    download.reset_mock()
    with Crossings() as seen:
        runner.launch(step)
    assert seen.ops == [torch.ops.aten._to_copy.default]
    assert download.call_count == 1  # so no op raised, and it was not retried in parts
    assert not download.return_value.wait.called
