from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from foveal import LLM, ConfigError
from foveal.options.engine import EngineConfig
from foveal.worker.memory import ModelFacts, available_bytes, available_host_bytes, plan_capacity
from tests.support.files import write_files

GB, PAGE = 2**30, 2**20


def plan(positions=8192, free=64 * GB, device="cpu", row_bytes=0, **options):
    facts = ModelFacts(1, 1, 1, None, (), None, device, positions, PAGE, row_bytes)
    return plan_capacity(EngineConfig(model="m", **options), facts, free)


def test_the_default_is_a_gigabyte_or_one_context_whichever_is_larger():
    assert (plan().pages, plan().max_length) == (1024, 8192)
    assert plan(positions=65536).pages == 4096


def test_short_memory_shortens_the_context_and_says_so(caplog):
    capacity = plan(positions=65536, free=GB)
    assert capacity.pages * PAGE < GB
    assert capacity.max_length == capacity.pages * 16
    assert f"only {capacity.max_length} tokens" in caplog.text


def test_a_context_that_was_asked_for_is_not_shortened():
    with pytest.raises(ConfigError, match="max_model_len is 65536"):
        plan(positions=65536, free=GB, max_model_len=65536)


@pytest.mark.parametrize(
    "options", [{}, {"mm_processor_cache_gb": 8}, {"kv_cache_memory_bytes": 9 * GB + GB // 2}]
)
def test_the_caches_fill_a_gpu_and_no_more(options):
    capacity = plan(free=10 * GB, device="cuda", row_bytes=2**14, **options)
    assert 9.99 * GB < capacity.pages * PAGE + capacity.unit_rows * 2**14 <= 10 * GB


def test_given_sizes_must_fit_together():
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes with mm_processor_cache_gb exceeds"):
        plan(free=10 * GB, device="cuda", row_bytes=1, mm_processor_cache_gb=8, kv_cache_memory_bytes=7 * GB)


def test_other_accelerators_follow_the_cpus_rule():
    assert plan(device="mps") == plan() != plan(device="cuda")


def test_what_pytorch_keeps_for_reuse_is_given_back(tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", emptied := mock.Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GB * emptied.call_count, GB))
    assert available_bytes(torch.device("cuda")) == GB
    LLM(tiny_llama).close()
    assert emptied.call_count == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8 * GB),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                "sys/fs/cgroup/pod/job/memory.max": "max",
                "sys/fs/cgroup/pod/job/memory.current": GB,
                "sys/fs/cgroup/pod/memory.max": 4 * GB,
                "sys/fs/cgroup/pod/memory.current": 3 * GB,
                "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GB}",
            },
            2 * GB,
        ),
        (
            {  # in a container, the group's own path is not mounted
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/x",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": GB,
            },
            3 * GB,
        ),
    ],
    ids=["no cgroup", "version 2", "version 1"],
)
def test_available_memory_respects_cgroups(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=8 * GB))
    write_files(tmp_path, files)
    assert available_host_bytes(tmp_path) == expected
