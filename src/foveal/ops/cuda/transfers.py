"""Moves many small arrays in one copy, without waiting for the device."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays: TypeAlias = dict[str, NDArray[Any]]

_ALIGNMENT = 16  # Triton compiles a kernel again for pointers that are aligned to less


def upload(arrays: Mapping[str, NDArray[Any]], device: torch.device) -> dict[str, Tensor]:
    *starts, size = accumulate(
        (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()), initial=0
    )
    # PyTorch keeps pinned memory from its next user until the copy is done.
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = staged.numpy()
    for start, array in zip(starts, arrays.values(), strict=True):
        memory[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
    moved = staged.to(device, non_blocking=True)
    return {
        name: moved[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for start, (name, array) in zip(starts, arrays.items(), strict=True)
    }


class Download:
    """Tensors on their way to the host. Floats arrive as float32, and all else as int32."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._forms = {name: (x.shape, x.is_floating_point()) for name, x in tensors.items()}
        words = torch.cat(
            [
                (x.float().view(torch.int32) if x.is_floating_point() else x.int()).flatten()
                for x in tensors.values()
            ]
        )
        self._words, self._arrived = words.to("cpu", non_blocking=True), None
        if words.is_cuda:
            self._arrived = torch.cuda.current_stream(words.device).record_event()

    def wait(self) -> Arrays:
        if self._arrived is not None:
            self._arrived.synchronize()
        parts = torch.split(self._words, [shape.numel() for shape, _ in self._forms.values()])
        return {
            name: part.numpy().view(np.float32 if is_float else np.int32).reshape(shape)
            for part, (name, (shape, is_float)) in zip(parts, self._forms.items(), strict=True)
        }
