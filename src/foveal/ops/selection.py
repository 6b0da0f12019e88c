"""Chooses the back end for a device and a number format."""

import os

import torch

from foveal.errors import ConfigError
from foveal.notices import notice_once
from foveal.ops.backend import Backend
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.ops.torch_backend import TorchBackend

_OVERRIDE = "FOVEAL_BACKEND"


def select_backend(device: str, dtype: str, quantization: str | None = None) -> Backend:
    """`dtype` is "auto", "float32", "bfloat16" or "float16"; `quantization` is "int8" or "int4"."""
    backend = _select(device, dtype, quantization)
    if quantization and isinstance(backend, TorchBackend):
        raise ConfigError(
            f"quantization={quantization!r} needs the native CPU kernels, "
            f"but the torch back end runs here (device={device!r}, dtype={dtype!r})."
        )
    return backend


def _select(device: str, dtype: str, quantization: str | None) -> Backend:
    try:
        target = torch.device("cpu" if device == "auto" else device)
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from error
    if target.type != "cpu":
        notice_once(f"There are no native kernels for {target.type}, so the slower torch back end stands in.")
        return TorchBackend(target, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype))

    available, wanted = list(instruction_sets()), os.environ.get(_OVERRIDE)
    if wanted and wanted not in [*available, "torch"]:
        raise ConfigError(f"{_OVERRIDE}={wanted}: this processor runs {', '.join([*available, 'torch'])}.")
    if dtype == "float32" or wanted == "torch":
        return TorchBackend()
    if not available:
        notice_once("This build has no native kernels, so the slower torch back end stands in.")
        return TorchBackend()
    if available == ["portable"] and not wanted:
        notice_once("This processor has neither AVX2 nor NEON, so the slower portable kernels stand in.")
    if dtype != "auto":
        notice_once(f"On a CPU, dtype={dtype!r} selects the 16-bit integer kernels, which are more exact.")
    return CpuBackend(wanted or available[0], quantization)
