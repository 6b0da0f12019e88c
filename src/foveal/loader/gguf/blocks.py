"""GGUF's types as the kernels' codes. Each type cuts a row into blocks of 32 or 256 weights."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from foveal.ops.coded import Coded, Codes, Form, Matrix

_Array: TypeAlias = NDArray[Any]
# Of each block: signed codes [weights], and the scales and any offsets of its equal groups.
_Unpacked: TypeAlias = tuple[_Array, _Array, _Array | None]

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_WIDENED_AT_ONCE = 256  # rows


def _half(blocks: _Array, start: int) -> _Array:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(data: _Array, bits: int, run: int) -> _Array:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those, and so on."""
    fields = np.stack([(data >> shift).reshape(-1, run) for shift in range(0, 8, bits)], axis=1)
    fields &= (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _signed(codes: _Array, bits: int, scales: _Array, offsets: _Array | None = None) -> _Unpacked:
    """Centres the codes, and moves them to the top of 4 or 6 bits, where the kernels are most exact."""
    middle, gain = 1 << (bits - 1), 1 << (bits % 2)
    centred = (codes.view(np.int8) - middle) * gain
    return centred, scales / gain, None if offsets is None else offsets + middle * scales


def _five_bits(data: _Array) -> _Array:
    codes: _Array = _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) * 16
    return codes


def _scales_and_offsets(blocks: _Array) -> tuple[_Array, _Array]:
    """Eight of each, of 6 bits. The last four keep their top two bits above the first four."""
    first, last = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4)
    both = np.concatenate([first & 63, last | first >> 6 << 4], axis=2)
    return both[:, 0] * _half(blocks, 0), both[:, 1] * -_half(blocks, 2)


def _q3_k(blocks: _Array) -> _Unpacked:
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) * 16
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    return _signed(codes, 3, (scales.view(np.int8) - 32) * _half(blocks, 108))


def _q5_k(blocks: _Array) -> _Unpacked:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return _signed(codes, 5, *_scales_and_offsets(blocks))


def _q6_k(blocks: _Array) -> _Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return _signed(codes, 6, blocks[:, 192:208].view(np.int8) * _half(blocks, 208))


def _looked_up(data: _Array) -> _Array:
    return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[_fields(data, 4, 16)]


def _iq4_xs(blocks: _Array) -> _Unpacked:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    return _looked_up(blocks[:, 8:]), (scales.view(np.int8) - 32) * _half(blocks, 0), None


_CODED: dict[Type, tuple[Form, Callable[[_Array], _Unpacked]]] = {
    Type.Q3_K: (Form(4, False), _q3_k),
    Type.Q4_0: (Form(4, False), lambda b: _signed(_fields(b[:, 2:], 4, 16), 4, _half(b, 0))),
    Type.Q4_1: (Form(4, True), lambda b: _signed(_fields(b[:, 4:], 4, 16), 4, _half(b, 0), _half(b, 2))),
    Type.Q4_K: (Form(4, True), lambda b: _signed(_fields(b[:, 16:], 4, 32), 4, *_scales_and_offsets(b))),
    Type.Q5_0: (Form(6, False), lambda b: _signed(_five_bits(b[:, 2:]), 5, _half(b, 0))),
    Type.Q5_1: (Form(6, True), lambda b: _signed(_five_bits(b[:, 4:]), 5, _half(b, 0), _half(b, 2))),
    Type.Q5_K: (Form(6, True), _q5_k),
    Type.Q6_K: (Form(6, False), _q6_k),
    Type.Q8_0: (Form(8, False), lambda b: (b[:, 2:].view(np.int8), _half(b, 0), None)),
    Type.IQ4_NL: (Form(8, False), lambda b: (_looked_up(b[:, 2:]), _half(b, 0), None)),
    Type.IQ4_XS: (Form(8, False), _iq4_xs),
}


def coded_form(kind: Type) -> Form | None:
    return _CODED[kind][0] if kind in _CODED else None


@cache
def is_readable(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def matrix_of(data: _Array, kind: Type, columns: int) -> Matrix:
    """`data` has the bytes of each row."""
    shape = (len(data), columns)
    if kind in FLOATS:
        return torch.from_numpy(data).view(FLOATS[kind])
    if kind in _CODED:
        return Coded(_CODED[kind][0], shape, lambda own: _codes(data[own.numpy()], kind))
    floats = np.empty(shape, np.float32)
    for first in range(0, len(data), _WIDENED_AT_ONCE):
        piece = slice(first, first + _WIDENED_AT_ONCE)
        floats[piece] = gguf.dequantize(data[piece], kind)
    return torch.from_numpy(floats)


def _codes(rows: _Array, kind: Type) -> Codes:
    (form, unpack), (weights, size) = _CODED[kind], gguf.GGML_QUANT_SIZES[kind]
    codes, scales, offsets = unpack(rows.reshape(-1, size))

    def by_row(x: _Array) -> Tensor:
        return torch.from_numpy(x.reshape(len(rows), -1))

    scales = scales.repeat(weights // form.run // scales.shape[1], axis=1)
    return Codes(by_row(codes), by_row(scales), None if offsets is None else by_row(offsets))
