import subprocess
from unittest import mock

import pytest
import torch

from foveal.errors import ConfigError
from foveal.ops import selection
from foveal.ops.selection import select_backend
from tests.support.devices import needs_triton


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("FOVEAL_BACKEND", raising=False)


def test_the_override_picks_an_instruction_set(backend, monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", backend.name)
    assert select_backend("auto", "auto").name == backend.name


def test_float32_is_the_torch_back_end(caplog):
    assert select_backend("cpu", "float32").name == "torch"
    assert not caplog.messages


def test_half_precision_is_the_native_path_with_a_notice(backend, caplog):
    assert select_backend("cpu", "bfloat16").name != "torch"
    assert "16-bit integer" in caplog.text


def test_torch_stands_in_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(selection, "instruction_sets", dict)
    assert [select_backend("auto", "auto").name for _ in range(2)] == ["torch", "torch"]
    assert caplog.text.count("stands in") == 1


def test_the_torch_back_end_refuses_quantization(monkeypatch):
    with pytest.raises(ConfigError, match=r"quantization='int8'.*dtype='float32'"):
        select_backend("cpu", "float32", "int8")
    monkeypatch.setenv("FOVEAL_BACKEND", "torch")
    with pytest.raises(ConfigError, match="quantization='int4'"):
        select_backend("cpu", "auto", "int4")


@pytest.mark.parametrize(("names", "notices"), [(["portable"], 1), (["fast", "portable"], 0)])
def test_the_portable_kernels_stand_in_last_and_say_so_once(monkeypatch, caplog, names, notices):
    monkeypatch.setattr(selection, "instruction_sets", lambda: dict.fromkeys(names))
    monkeypatch.setattr(selection, "CpuBackend", lambda name, _: name)
    assert [select_backend("auto", "auto") for _ in range(2)] == [names[0]] * 2
    assert caplog.text.count("portable kernels") == notices


@pytest.fixture
def capability(monkeypatch):
    """Pretends that there is a GPU."""
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(selection, "fault_of", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability := mock.Mock(return_value=(8, 0)))
    return capability


@pytest.fixture
def driver(monkeypatch):
    """Triton's, which would look for the GPU."""
    monkeypatch.setattr("triton.runtime.driver", driver := mock.Mock(), raising=False)
    return driver.active


@needs_triton
def test_auto_takes_a_gpu_in_bfloat16(capability, driver, caplog):
    ops = select_backend("auto", "auto", "int8")
    assert (ops.name, str(ops.device), ops.dtype) == ("triton", "cuda:0", torch.bfloat16)
    assert select_backend("auto", "float32").name == "torch"
    assert not caplog.messages
    with pytest.raises(ConfigError, match="'int4' runs on a CPU only"):
        select_backend("auto", "auto", "int4")


@needs_triton
def test_triton_without_a_c_compiler_gives_way(capability, driver, caplog, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    ops = select_backend("auto", "auto")
    assert (ops.name, ops.dtype) == ("torch", torch.bfloat16)
    assert "needs a C compiler" in caplog.text


@needs_triton
def test_triton_without_pythons_headers_gives_way_with_a_notice(capability, driver, caplog):
    driver.get_current_target.side_effect = subprocess.CalledProcessError(1, "gcc")
    assert select_backend("auto", "auto").name == "torch"
    assert "C headers (CalledProcessError)" in caplog.text


def test_an_old_gpu_gets_the_torch_back_end_with_a_notice(capability, caplog):
    capability.return_value = (7, 5)
    ops = select_backend("auto", "auto")
    assert (ops.name, ops.dtype) == ("torch", torch.float16)
    assert "below 8.0" in caplog.text


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="device='abacus'"):
        select_backend("abacus", "auto")
    with pytest.raises(ConfigError, match="device='hpu'"):
        select_backend("hpu", "auto")
    monkeypatch.setenv("FOVEAL_BACKEND", "mmx")
    with pytest.raises(ConfigError, match="FOVEAL_BACKEND=mmx"):
        select_backend("cpu", "auto")
