"""Estimates the memory that a checkpoint's weights will take, before any is read."""

import math
from collections.abc import Mapping, Sequence

from foveal.ops.backend import Backend


def packed_bytes(shapes: Mapping[str, Sequence[int]], backend: Backend) -> int:
    # Of all the blocks in a model, only the decoder's layers have a norm of this name.
    marker = "input_layernorm.weight"
    layers = tuple(name.removesuffix(marker) for name in shapes if name.endswith(marker))
    has_own_head = any(name.endswith("lm_head.weight") for name in shapes)
    head = "lm_head.weight" if has_own_head else "embed_tokens.weight"
    return sum(
        backend.quantized_bytes(*shape)
        if len(shape) == 2 and all(shape) and (name.startswith(layers) or name.endswith(head))
        else math.prod(shape) * backend.weight_bytes
        for name, shape in shapes.items()
    )
