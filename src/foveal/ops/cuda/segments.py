"""The towers' attention: PyTorch's flash kernel, over packed segments of any lengths."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

_DIM_MULTIPLE = 8  # that the flash kernel asks of a head


class Segments(NamedTuple):
    """Lengths on the device. Segments may be empty, and rows after the last belong to none."""

    offsets: Tensor  # [segments + 1], int32
    longest: int  # or any larger number

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        offsets = torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32)
        return cls(offsets.to(device), max(lengths))


def attend_within(query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments) -> Tensor:
    """From [rows, heads, head_dim] each to [rows, heads * head_dim]. A row of no segment gets anything."""
    dim = query.shape[2]
    if padding := -dim % _DIM_MULTIPLE:
        query, key, value = (functional.pad(x, (0, padding)) for x in (query, key, value))
    attend = _one_by_one if query.is_cpu else _flash
    return attend(query, key, value, queries, keys, dim**-0.5)[:, :, :dim].flatten(1)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, scale: float
) -> Tensor:
    # The op beneath torch.nn.attention.varlen, which older releases lack.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        queries.offsets,
        keys.offsets,
        queries.longest,
        keys.longest,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
    )[0]
    return output


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, scale: float
) -> Tensor:
    """Stands in for the flash kernel beside Triton's interpreter, and takes the same liberties."""
    output = torch.full_like(query, torch.nan)
    bounds = zip(pairwise(queries.offsets.tolist()), pairwise(keys.offsets.tolist()), strict=True)
    for (first, end), (first_key, keys_end) in bounds:
        own, seen = slice(first, end), slice(first_key, keys_end)
        if end - first > queries.longest or keys_end - first_key > keys.longest:
            raise ValueError("A segment is longer than the kernel was told.")
        if first < end:
            q, k, v = (x.transpose(0, 1).float() for x in (query[own], key[seen], value[seen]))
            output[own] = functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(0, 1)
    return output
