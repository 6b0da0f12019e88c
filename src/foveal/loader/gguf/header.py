"""A GGUF file's fields, and where its tensors lie.

`gguf.GGUFReader` makes two arrays of each token and merge, which for Qwen3.5 takes 20 s and 0.7 GB.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from foveal.errors import CheckpointError
from foveal.loader.gguf import blocks
from foveal.loader.tensors import FileRows, OpenFiles
from foveal.loader.written import Extent, check_written
from foveal.ops.coded import Form, Matrix

_VERSIONS = (2, 3)
_COUNT = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # outermost first, as in PyTorch
    type: GGMLQuantizationType
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def is_float(self) -> bool:
        return self.type in blocks.FLOATS

    @property
    def form(self) -> Form | None:
        return blocks.coded_form(self.type)

    def check_readable(self) -> None:
        if not blocks.is_readable(self.type):
            raise CheckpointError(
                f"The tensor {self.name} of {self.path.name} has the type {self.type.name}, which is not "
                "supported. Take another file of this model, such as Q4_K_M or Q8_0."
            )

    def read(self, rows: range, files: OpenFiles) -> Matrix:
        """[rows, the last axis]"""
        data = files.mapped(self.path, self.offset + rows.start * self.row_bytes, len(rows) * self.row_bytes)
        return blocks.matrix_of(data.reshape(len(rows), -1), self.type, self.shape[-1])

    def rows_in_file(self) -> FileRows:
        decode = partial(blocks.matrix_of, kind=self.type, columns=self.shape[-1])
        return FileRows(self.path, self.offset, self.row_bytes, decode)


class Header(NamedTuple):
    name: str  # of its first file
    fields: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.fields.get("general.architecture"))


def read_header(paths: Sequence[Path]) -> Header:
    """Of a whole file, or of all the parts of a split one."""
    first, *others = parts = [_read(path) for path in paths]
    for number, part in enumerate(parts):
        stated = part.fields.get("split.no", 0), part.fields.get("split.count") or 1
        if stated != (number, len(parts)):
            raise CheckpointError(
                f"{part.name} is part {stated[0] + 1} of {stated[1]}, but is named as part {number + 1} of "
                f"{len(parts)}. The names of a split model's files end as in -00001-of-00003.gguf."
            )
    for part in others:
        first.tensors.update(part.tensors)
    if len(first.tensors) != first.fields.get("split.tensors.count", len(first.tensors)):
        raise CheckpointError(f"The parts of {first.name} do not belong together. Download them again.")
    return first


def _read(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file, or its download did not finish.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _parsed(path, _Cursor(data))
            tensors = (each for each in header.tensors.values() if blocks.is_readable(each.type))
            check_written(
                path, file, (Extent(t.offset, t.rows * t.row_bytes, t.name, t.shape) for t in tensors)
            )
            return header
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    except CheckpointError:
        raise
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or cut short in its header. Download it again.") from error


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 4

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.offset)
        self.offset += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """A vocabulary has half a million, so the loop keeps to local names."""
        data, end, read_size = self.data, self.offset, _COUNT.unpack_from
        strings = []
        for _ in range(count):
            start = end + _COUNT.size
            end = start + read_size(data, end)[0]
            if end > len(data):
                raise IndexError
            strings.append(data[start:end].decode())
        self.offset = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        numbers: list[Any] = np.frombuffer(self.data, dtype, count, self.offset).tolist()
        self.offset += count * dtype.itemsize
        return numbers

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, (axes,) = self.string(), self.numbers("I")
        *sizes, kind, offset = self.numbers(f"{axes}QIQ")
        return name, tuple(reversed(sizes)) or (1,), kind, offset


def _parsed(path: Path, cursor: _Cursor) -> Header:
    version, tensor_count, field_count = cursor.numbers("IQQ")
    if version not in _VERSIONS:
        raise CheckpointError(f"{path} is big-endian, or not of GGUF's version 2 or 3. Convert it again.")
    fields = {cursor.string(): cursor.values(cursor.numbers("I")[0], 1)[0] for _ in range(field_count)}
    listed = [cursor.tensor() for _ in range(tensor_count)]
    start = cursor.offset + -cursor.offset % fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, shape, kind, offset in listed:
        if kind not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(
                f"The tensor {name} of {path.name} has the type number {kind}, which is not known. "
                "Take another file of this model, such as Q4_K_M or Q8_0."
            )
        if (
            name in tensors
            or not all(shape)
            or shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType(kind)][0]
        ):
            raise ValueError(name)
        tensors[name] = TensorInfo(path, name, shape, GGMLQuantizationType(kind), start + offset)
    end = max((info.offset + info.rows * info.row_bytes for info in tensors.values()), default=0)
    if end > len(cursor.data):
        raise CheckpointError(
            f"{path} is cut short: it has {len(cursor.data):,} of its {end:,} bytes. Download it again."
        )
    return Header(path.name, fields, tensors)
