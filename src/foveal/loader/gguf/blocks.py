"""GGUF's types as the kernels' codes. Each type cuts a row into blocks of 32 or 256 weights."""

from functools import cache, partial
from typing import Any, TypeAlias

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from foveal.ops import _native
from foveal.ops.coded import Coded, Codes, Form, Matrix

_Array: TypeAlias = NDArray[Any]

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_WIDENED_AT_ONCE = 256  # rows


_FORMS = {
    **dict.fromkeys([Type.Q3_K, Type.Q4_0], Form(4, has_offsets=False)),
    **dict.fromkeys([Type.Q4_1, Type.Q4_K], Form(4, has_offsets=True)),
    **dict.fromkeys([Type.Q5_0, Type.Q6_K], Form(6, has_offsets=False)),
    **dict.fromkeys([Type.Q5_1, Type.Q5_K], Form(6, has_offsets=True)),
    **dict.fromkeys([Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS], Form(8, has_offsets=False)),
}


def coded_form(kind: Type) -> Form | None:
    return _FORMS.get(kind)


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
    if kind in _FORMS:
        return Coded(_FORMS[kind], shape, partial(_codes, data, kind, columns))
    floats = np.empty(shape, np.float32)
    for first in range(0, len(data), _WIDENED_AT_ONCE):
        piece = slice(first, first + _WIDENED_AT_ONCE)
        floats[piece] = gguf.dequantize(data[piece], kind)
    return torch.from_numpy(floats)


def _codes(data: _Array, kind: Type, columns: int, rows: Tensor) -> Codes:
    form = _FORMS[kind]
    codes = np.empty((len(rows), columns), np.int8)
    scales = np.empty((len(rows), columns // form.run), np.float32)
    offsets = np.empty_like(scales) if form.has_offsets else None
    _native.unpack_ggml_blocks(kind.name, data, rows.numpy(), codes, scales, offsets, torch.get_num_threads())
    return Codes(
        torch.from_numpy(codes),
        torch.from_numpy(scales),
        None if offsets is None else torch.from_numpy(offsets),
    )
