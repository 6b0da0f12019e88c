"""Chooses the back end for a device and a number format."""

import os
import shutil
from importlib.util import find_spec
from itertools import dropwhile

import torch

from foveal.errors import ConfigError
from foveal.ops.backend import Backend
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.ops.cuda.self_check import fault_of
from foveal.ops.torch_backend import TorchBackend
from foveal.utils.notices import notice_once

_OVERRIDE = "FOVEAL_BACKEND"
_OLDEST_GPU = (8, 0)  # the first with bfloat16 and flash attention


def resolved_device(device: str) -> str:
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def select_backend(
    device: str,
    dtype: str,
    quantization: str | None = None,
    *,
    has_cuda_kernels: bool = True,
    captures: bool = True,
) -> Backend:
    """`dtype` is "auto", "float32", "bfloat16" or "float16"; `quantization` is the engine's option.

    The CUDA kernels are checked first. So are their graphs, unless `captures` is false.
    """
    try:
        target = torch.device(resolved_device(device))
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from error
    backend = (_for_cpu if target.type == "cpu" else _for_accelerator)(target, dtype, quantization)
    if not has_cuda_kernels and backend.is_asynchronous:
        notice_once("This model's layers have no CUDA kernels, so the slower torch back end stands in.")
        backend = TorchBackend(backend.device, backend.dtype)
    if isinstance(backend, TorchBackend) and backend.is_asynchronous:
        backend.captures = captures
        backend = _checked(backend)
    if quantization and backend.name == "torch":
        raise ConfigError(
            f"quantization={quantization!r} needs foveal's own kernels, "
            f"but the torch back end runs here (device={device!r}, dtype={dtype!r})."
        )
    return backend


def _checked(backend: Backend) -> Backend:
    fault = fault_of(backend)
    if fault is None:
        torch.cuda.empty_cache()
        return backend
    try:
        backend.synchronize()
    except RuntimeError as error:
        raise ConfigError(
            f"{fault}, and the device cannot be used after that. Start again with {_OVERRIDE}=torch."
        ) from error
    notice_once(f"{fault}, so the slower torch back end stands in.")
    return TorchBackend(backend.device, backend.dtype)


def _for_cpu(device: torch.device, dtype: str, quantization: str | None) -> Backend:
    available, wanted = list(instruction_sets()), os.environ.get(_OVERRIDE)
    if wanted == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton") or dtype == "bfloat16":
            raise ConfigError(
                f"On a CPU, {_OVERRIDE}=triton needs Triton's interpreter (TRITON_INTERPRET=1), "
                "which takes float32 or float16."
            )
        return _triton(device, torch.float16 if dtype == "float16" else torch.float32, quantization)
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
    name = wanted or available[0]
    return CpuBackend(_with_sound_bytes(name) if quantization == "w8a8" else name, quantization)


def _with_sound_bytes(best: str) -> str:
    """The first instruction set, from `best` on, whose 8-bit tile passes its check on this processor."""
    sets = instruction_sets()
    for name in dropwhile(best.__ne__, sets):
        if not sets[name].multiplies_bytes_rightly():
            notice_once(f"The 8-bit kernels for {name} give wrong sums here, so slower ones stand in.")
            continue
        if name in ("neon", "portable"):
            notice_once(f"The {name} kernels have no 8-bit product, so quantization='int8' would be faster.")
        return name
    raise ConfigError("quantization='w8a8' gives wrong sums in this build. Use quantization='int8'.")


def _for_accelerator(device: torch.device, dtype: str, quantization: str | None) -> Backend:
    wanted, default = os.environ.get(_OVERRIDE), torch.float16 if _is_old_gpu(device) else torch.bfloat16
    kind = default if dtype == "auto" else getattr(torch, dtype)
    if wanted and wanted not in ("triton", "torch"):
        raise ConfigError(f"{_OVERRIDE}={wanted}: {device} runs triton or torch. For the CPU, set device.")
    if dtype == "float32" or wanted == "torch":
        return TorchBackend(device, kind)
    if obstacle := _obstacle_to_triton(device):
        notice_once(f"{obstacle}, so the slower torch back end stands in.")
        return TorchBackend(device, kind)
    return _triton(device, kind, quantization)


def _is_old_gpu(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) < _OLDEST_GPU


def _obstacle_to_triton(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"There are no kernels for {'ROCm' if device.type == 'cuda' else device.type}"
    if _is_old_gpu(device):
        return "This GPU's compute capability is below 8.0"
    if not find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler (gcc, clang, or the one that CC names) and finds none"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # which builds its C module against Python.h
    except Exception as error:
        return f"Triton cannot start, perhaps for lack of Python's C headers ({type(error).__name__})"
    return None


def _triton(device: torch.device, dtype: torch.dtype, quantization: str | None) -> Backend:
    from foveal.ops.cuda.backend import CudaBackend

    if quantization not in (None, "int8"):
        raise ConfigError(f"quantization={quantization!r} runs on a CPU only. A GPU takes int8.")
    return CudaBackend(device, dtype, quantization)
