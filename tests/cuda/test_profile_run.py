"""The run that sizes a GPU's caches. The device's counters are mocked, and its tensors have only shapes."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from foveal import ConfigError
from foveal.ops.torch_backend import TorchBackend
from foveal.options.engine import EngineConfig
from foveal.worker import profile_run
from tests.cuda.models import model_on, processor_of

pytestmark = pytest.mark.triton


def jobs_of(folder, **options):
    """The patches of each job's units."""
    ops, jobs = TorchBackend("meta"), []
    model = replace(model_on(ops, folder), encode=lambda units: jobs.append([unit.cost for unit in units]))
    profile_run.profile_run(model, ops, processor_of(folder), EngineConfig(model="", **options))
    return jobs


def test_it_fills_the_largest_graph_and_takes_the_largest_unit(folder_of):
    assert jobs_of(folder_of("idefics3")) == [[64] * 256]
    qwen = folder_of("qwen3-vl")
    assert jobs_of(qwen, max_model_len=9000) == [[16384], [16777216 // 16**2]]
    assert jobs_of(qwen, mm_processor_kwargs={"max_pixels": 640**2}) == [[1600] * 10]
    assert jobs_of(qwen, max_model_len=1000) == [[4096] * 4]


def test_the_peak_is_kept_back_and_too_little_memory_names_the_remedy(folder_of, monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.Mock())
    cuda.max_memory_reserved.return_value, cuda.memory_reserved.return_value = 900, 200
    monkeypatch.setattr(profile_run, "profile_run", run := mock.Mock())
    parts = None, mock.Mock(captures=False), processor_of(folder_of("qwen3-vl")), None
    assert profile_run.working_bytes(*parts) == 700
    run.side_effect = torch.OutOfMemoryError
    with pytest.raises(ConfigError, match=r"too little memory.*max_pixels"):
        profile_run.working_bytes(*parts)
