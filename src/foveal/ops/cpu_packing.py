"""Which form the CPU kernels hold each matrix in, and how it gets there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, get_args

import torch
from torch import Tensor

# After torch, so that the kernels bind to the OpenMP runtime that torch has loaded.
from foveal.ops import _native
from foveal.ops.backend import Role
from foveal.ops.buffers import BufferPool
from foveal.ops.coded import Coded, Form, Matrix, as_floats, form_of
from foveal.utils.notices import notice_once

_PACKED_AT_ONCE = 1 << 20  # weights converted to float32 at a time


@dataclass(frozen=True)
class PackedMatrix:
    native: _native.Matrix
    outputs: int
    inputs: int


class Layout(NamedTuple):
    bits: int
    rotated: bool = False
    code_run: int = 0  # the inputs that share a scale, if a checkpoint's own codes are kept


_FULL = Layout(16)
_SUMMABLE = Layout(15)  # int16 with the bit to spare that Winograd's tile needs
_PLANES = Layout(12)
_ROTATED = Layout(8, rotated=True)


def _layouts(quantization: str | None, instruction_set: str) -> dict[Role, Layout]:
    """A decoder's massive activations arise in its down projections, and multiply their rounding errors.

    A key's bias, as Qwen2 has, does the same to the errors of the queries. So both are "sensitive", and keep
    more bits than the rest of a layer. Experts do too, as twelve have been measured only on dense decoders.
    """
    layouts: dict[Role, Layout] = dict.fromkeys(get_args(Role), _SUMMABLE)
    layouts["plain"] = _FULL
    if quantization is None:
        layouts["quantized"] = layouts["layer"] = _PLANES
    elif quantization == "w8a8":
        layouts["quantized"] = layouts["sensitive"] = _PLANES
        # AVX2's 16-bit sums triple the rounding noise, which a tower bears and a decoder does not.
        layouts["layer"] = layouts["expert"] = Layout(8) if instruction_set.endswith("avx2") else _ROTATED
        layouts["block"] = _ROTATED
    else:
        narrow = Layout({"int8": 8, "int4": 4}[quantization])
        layouts["quantized"] = layouts["layer"] = layouts["sensitive"] = layouts["expert"] = narrow
    return layouts


class Packer:
    """Its matrices share slabs of memory, each of which is freed with the last of them."""

    def __init__(
        self, kernels: _native.InstructionSet, staging: BufferPool, quantization: str | None = None
    ) -> None:
        self._kernels, self._staging = kernels, staging
        self._layouts = _layouts(quantization, kernels.name)
        self._slabs = _native.Slabs(torch.get_num_threads())

    def bytes_of(self, role: Role, outputs: int, inputs: int, form: Form | None) -> int:
        return _native.Matrix.bytes(self._kernels, outputs, inputs, *self._layout(role, form))

    def pack(self, role: Role, parts: Sequence[Matrix]) -> PackedMatrix:
        """One part below another. Parts of different forms become a stack, if each ends with a panel."""
        runs = [list(run) for _, run in groupby(parts, lambda part: self._layout(role, form_of(part)))]
        if any(sum(map(len, run)) % self._kernels.columns for run in runs[:-1]):
            notice_once(
                "Some quantised layers are fused with layers of another type, and so take 16 bits a weight."
            )
            matrices = [self._from_floats(_FULL, parts)]
        else:
            matrices = [self._from_alike(role, run) for run in runs]
        native = _native.Matrix(matrices) if matrices[1:] else matrices[0]
        return PackedMatrix(native, sum(map(len, parts)), parts[0].shape[1])

    def _layout(self, role: Role, form: Form | None) -> Layout:
        """Codes cannot be rotated, so they reach the 8-bit tile only by being rounded again.

        That pays where many rows meet a matrix. Few meet each expert, so there the bytes count for more.
        """
        layout = self._layouts[role]
        if form is None or (layout.rotated and role != "expert"):
            return layout
        return Layout(form.bits, code_run=form.run)

    def _from_alike(self, role: Role, parts: Sequence[Matrix]) -> _native.Matrix:
        layout = self._layout(role, form_of(parts[0]))
        if not layout.code_run:
            return self._from_floats(layout, parts)
        matrix, first = self._new(layout, parts), 0
        for part in parts:
            assert isinstance(part, Coded)
            for codes, scales, offsets in map(part.read, part.pieces()):
                matrix.write_codes(
                    first,
                    codes.contiguous().numpy(),
                    scales.contiguous().numpy(),
                    None if offsets is None else offsets.contiguous().numpy(),
                    torch.get_num_threads(),
                )
                first += len(codes)
        return matrix

    def _from_floats(self, layout: Layout, parts: Sequence[Matrix]) -> _native.Matrix:
        matrix = self._new(layout, parts)
        outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        step = max(1, _PACKED_AT_ONCE // inputs // _native.BAND_ROWS) * _native.BAND_ROWS
        for first in range(0, outputs, step):
            staged = self._staging.take(min(step, outputs - first), inputs)
            _copy_rows(parts, first, torch.from_numpy(staged))
            matrix.write_rows(first, staged, torch.get_num_threads())
        return matrix

    def _new(self, layout: Layout, parts: Sequence[Matrix]) -> _native.Matrix:
        return _native.Matrix(self._kernels, self._slabs, sum(map(len, parts)), parts[0].shape[1], *layout)


def _copy_rows(parts: Sequence[Matrix], first: int, target: Tensor) -> None:
    """Fills `target` from row `first` on of the parts, taken one below another."""
    for part in parts:
        rows = part[first : first + len(target), :]
        if len(rows):
            target[: len(rows)] = as_floats(rows)
        first = max(0, first - len(part))
        target = target[len(rows) :]
