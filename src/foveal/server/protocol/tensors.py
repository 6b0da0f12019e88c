"""Tensors in replies: the memory that they take, and their two spellings."""

import base64
from typing import Any, Literal, TypeAlias

import torch
from numpy.typing import NDArray

Encoding: TypeAlias = Literal["float", "base64"]
BYTES_PER_VALUE = {"float": 48, "base64": 20}  # the value, and the copies of its text on the way out


def array_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Narrower floats, which few clients can read, become float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


def spelt(array: NDArray[Any], encoding: Encoding) -> object:
    """For `json_response`. Base64 holds the values little-endian, in row-major order."""
    if encoding == "float":
        return array
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()
