import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foveal import LLM
from foveal.utils.platform import fit_threads_to_cores, usable_cores
from tests.support.files import write_files
from tests.support.threads import threads


@pytest.fixture(autouse=True)
def _bound_to_16_of_64_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)


def version_2(job, pod="max 100000"):
    return {
        "proc/self/cgroup": "0::/pod/job",
        "sys/fs/cgroup/pod/job/cpu.max": job,
        "sys/fs/cgroup/pod/cpu.max": pod,
    }


def version_1(quota):
    return {  # in a container, the group's own path is not mounted
        "proc/self/cgroup": "6:cpuset:/x\n5:cpu,cpuacct:/docker/x\n4:memory:/docker/x",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 50000,
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 16, id="no cgroup"),
        pytest.param(version_2("max 100000"), 16, id="version 2 without a quota"),
        pytest.param(version_2("400000 100000"), 4, id="version 2"),
        pytest.param(version_2("400000 100000", pod="300000 100000"), 3, id="a tighter parent"),
        pytest.param(version_2("250000 100000"), 3, id="a fraction"),
        pytest.param(version_2("10000 100000"), 1, id="less than a core"),
        pytest.param(version_2("3200000 100000"), 16, id="a tighter affinity"),
        pytest.param(version_1(-1), 16, id="version 1 without a quota"),
        pytest.param(version_1(300000), 6, id="version 1"),
    ],
)
def test_usable_cores_respect_affinity_and_quotas(tmp_path, files, expected):
    assert usable_cores(write_files(tmp_path, files)) == expected


def test_every_core_counts_where_there_is_no_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert usable_cores(tmp_path) == 64


@pytest.mark.parametrize(("before", "after"), [(8, 3), (3, 3), (1, 1)])
def test_threads_are_lowered_to_the_quota_and_never_raised(tmp_path, before, after):
    with threads(before), ThreadPoolExecutor(1) as step_loop:
        fit_threads_to_cores(write_files(tmp_path, version_2("300000 100000")))
        assert torch.get_num_threads() == step_loop.submit(torch.get_num_threads).result() == after


def test_an_engine_fits_its_threads_when_it_starts(tiny_llama, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with threads(4):
        LLM(tiny_llama)
        assert torch.get_num_threads() == 1
