"""The towers' attention, over packed segments of any lengths.

A program takes one head of a block of rows, which may belong to several segments. So the launch depends on
the number of rows alone, and one graph serves any segments.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from foveal.ops.cuda.layout import Segments

_NO_SCORE = tl.constexpr(-1e30)  # not -inf: the difference of two must be a number


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, heads: int, queries: Segments, keys: Segments
) -> Tensor:
    """All are [rows, heads * head_dim]. A row of no segment gets anything."""
    rows, dim = min(len(query), len(queries.of_rows)), query.shape[1] // heads
    output, block_dim = query.new_empty(query.shape), max(16, triton.next_power_of_2(dim))
    block_rows = 128 if block_dim <= 128 else 64
    _attend_within[triton.cdiv(rows, block_rows), heads](
        query,
        key,
        value,
        output,
        queries.of_rows,
        keys.offsets,
        rows,
        query.stride(0),
        key.stride(0),
        value.stride(0),
        math.log2(math.e) / math.sqrt(dim),
        DIM=dim,
        BLOCK_ROWS=block_rows,
        BLOCK_KEYS=block_rows // 2,
        BLOCK_DIM=block_dim,
        num_warps=8,
        num_stages=3 if block_dim <= 64 else 2,
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _attend_within(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    segments: tl.tensor,
    key_offsets: tl.tensor,
    rows: int,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    scale: float,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Scores and weights are in base 2."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    segment = tl.load(segments + row, row < rows, -1)
    end = tl.load(key_offsets + segment + 1, segment >= 0, 0)  # each row sees the keys from `first` to `end`
    last_end = tl.max(end)
    first = tl.where(segment >= 0, tl.load(key_offsets + segment, segment >= 0, 0), last_end)
    in_head = tl.arange(0, BLOCK_DIM)[None, :] < DIM
    column = tl.program_id(1) * DIM + tl.arange(0, BLOCK_DIM)[None, :]
    is_query = (segment >= 0)[:, None] & in_head
    q = tl.load(queries + row[:, None] * query_stride + column, is_query, 0.0)

    peak = tl.full([BLOCK_ROWS], _NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for start in range(tl.min(first), last_end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        is_key, place = (index < last_end)[:, None] & in_head, index.to(tl.int64)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(keys + place * key_stride + column, is_key, 0.0))) * scale
        is_seen = (index[None, :] >= first[:, None]) & (index[None, :] < end[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        v = tl.load(values + place * value_stride + column, is_key, 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None])
        peak, total = new_peak, total * fading + tl.sum(weights, 1)
    tl.store(output + row[:, None] * tl.num_programs(1) * DIM + column, mixed / total[:, None], is_query)
