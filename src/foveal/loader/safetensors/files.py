"""Where a checkpoint's tensors lie in its files.

The safetensors package gives no offsets, and its pages stay resident until the whole file is closed.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.loader.tensors import FileRows, OpenFiles
from foveal.loader.written import Extent, check_written

_LARGEST_HEADER = 100_000_000  # the format's own limit
_TYPES: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    **{
        f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}


class Safetensor(NamedTuple):
    path: Path
    name: str
    shape: Sequence[int]
    dtype: str  # as safetensors names it
    offset: int
    form: None = None
    reason_to_widen: None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _TYPES[self.dtype].itemsize

    def read(self, files: OpenFiles) -> Tensor:
        dtype = _TYPES[self.dtype]
        if not self.size:
            return torch.empty(self.shape, dtype=dtype)
        data = torch.from_numpy(files.mapped(self.path, self.offset, self.size))
        aligned = data.clone() if self.offset % dtype.itemsize else data
        return aligned.view(dtype).view(self.shape)

    def entry(self, index: int) -> "Safetensor":
        """Along its first axis."""
        return self._replace(shape=self.shape[1:], offset=self.offset + index * self.size // self.shape[0])

    def integers(self, files: OpenFiles) -> list[int]:
        """For a tensor of a few values, which is not worth mapping."""
        data = bytearray(files.copied(self.path, self.offset, self.size))
        return torch.frombuffer(data, dtype=_TYPES[self.dtype]).tolist()

    def rows_in_file(self) -> FileRows:
        def decoded(data: NDArray[np.uint8]) -> Tensor:
            return torch.from_numpy(data).view(_TYPES[self.dtype])

        return FileRows(self.path, self.offset, self.size // self.shape[0], decoded)


def tensors_in(path: Path) -> list[Safetensor]:
    try:
        with path.open("rb") as file:
            tensors = _listed(path, file)
            check_written(path, file, (Extent(t.offset, t.size, t.name, t.shape) for t in tensors))
            return tensors
    except CheckpointError:
        raise
    except (OSError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or cut short: {error}") from error


def _listed(path: Path, file: BinaryIO) -> list[Safetensor]:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > _LARGEST_HEADER:
        raise ValueError("its header is too large")
    header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    end, tensors = 8 + header_size, []
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        tensor = Safetensor(path, name, entry["shape"], entry["dtype"], end)
        if tensor.dtype not in _TYPES:
            raise CheckpointError(f"The tensor {name} is {tensor.dtype}, which is not supported.")
        if not all(isinstance(size, int) and size >= 0 for size in tensor.shape):
            raise ValueError(f"the tensor {name} has no valid shape")
        end += tensor.size
        if [8 + header_size + offset for offset in entry["data_offsets"]] != [tensor.offset, end]:
            raise ValueError(f"the tensor {name} is out of its place")
        tensors.append(tensor)
    if end != path.stat().st_size:
        raise ValueError(f"it should have {end:,} bytes")
    return tensors
