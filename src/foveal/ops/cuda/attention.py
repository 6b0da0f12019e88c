"""Attention: the decoder's, which is causal and over cached pages, and the towers', within packed segments.

Both take keys a block at a time, with a running softmax. Scores and weights are in base 2.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.core.step import PAGE_TOKENS
from foveal.ops.backend import Heads
from foveal.ops.cuda.layout import Layout, Segments, tile_height

_INTERPRETED_PROGRAMS = 16  # few, but enough to split
_MOST_SPLITS = 32
_NO_SCORE = tl.constexpr(-1e30)  # not -inf: the difference of two must be a number


@lru_cache
def _programs_to_fill(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROGRAMS
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


def attend(queries: Tensor, cache: Tensor, heads: Heads, layout: Layout) -> Tensor:
    """queries: [rows, heads * head_dim]. Rows that are in no tile are left unwritten.

    A program takes one tile and one head of keys, which all its queries share. Where tiles are too few to
    fill the device, several programs each take a span of a tile's keys, and a second kernel merges them.
    """
    rows, tiles = len(queries), len(layout.tiles)
    splits = max(1, min(_MOST_SPLITS, _programs_to_fill(queries.device) // (tiles * heads.key_value)))
    output, parts, weights = torch.empty_like(queries), None, None
    if splits > 1:
        parts = queries.new_empty(rows, heads.query, splits, heads.dim, dtype=torch.float32)
        weights = queries.new_empty(rows, heads.query, splits, dtype=torch.float32)
    block_dim = max(16, triton.next_power_of_2(heads.dim))
    sizes = {
        "KEY_HEADS": heads.key_value,
        "GROUP": heads.query // heads.key_value,
        "DIM": heads.dim,
        "HEIGHT": tile_height(rows, heads),
        "BLOCK_KEYS": 64 if block_dim <= 128 else 32,
        "BLOCK_DIM": block_dim,
    }
    _attend[tiles, heads.key_value, splits](
        queries,
        cache,
        layout.tiles,
        layout.pages,
        parts if splits > 1 else output,
        weights,
        splits,
        math.log2(math.e) / math.sqrt(heads.dim),
        PAGE=PAGE_TOKENS,
        **sizes,
        num_stages=2,
    )
    if splits > 1:
        _merge[tiles, heads.key_value](parts, weights, layout.tiles, output, splits, **sizes)
    return output


@triton.jit
def _mix(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, scores: tl.tensor, seen: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to each query's largest score, its sum of weights and its weighted values."""
    scores = tl.where(seen, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
    return new_peak, total * fading + tl.sum(weights, 1), mixed


@triton.jit
def _tile(
    tiles: tl.tensor,
    splits: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For each query: its index among all rows' heads, whether it exists, and the last key that it sees.

    Then the number of keys that any sees, which is 0 for padding, and how many of them a split takes.
    """
    tile = tiles + 4 * tl.program_id(0)
    first_row, rows, first_index = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    row, member = tl.arange(0, HEIGHT) // GROUP, tl.arange(0, HEIGHT) % GROUP
    query = ((first_row + row).to(tl.int64) * KEY_HEADS + tl.program_id(1)) * GROUP + member
    keys = first_index + rows
    span = tl.maximum(tl.cdiv(keys, splits * BLOCK_KEYS), 1) * BLOCK_KEYS
    return query, row < rows, first_index + row, keys, span


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    output: tl.tensor,
    log_weights: tl.tensor,
    splits: int,
    scale: float,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    query, exists, last_seen, keys, span = _tile(tiles, splits, KEY_HEADS, GROUP, HEIGHT, BLOCK_KEYS)
    first = tl.program_id(2) * span
    if first >= keys:
        return
    end, table = tl.minimum(first + span, keys), pages + tl.load(tiles + 4 * tl.program_id(0) + 3)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    is_query = exists[:, None] & (column < DIM)
    q = tl.load(queries + query[:, None] * DIM + column, is_query, 0.0)

    peak = tl.full([HEIGHT], _NO_SCORE, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    mixed = tl.zeros([HEIGHT, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.load(table + index // PAGE, index < end, 0).to(tl.int64) * PAGE + index % PAGE
        entry = cache + (slot[:, None] * 2 * KEY_HEADS + tl.program_id(1)) * DIM + column
        is_written = (index < end)[:, None] & (column < DIM)  # the rest of a page may hold anything
        scores = tl.dot(q, tl.trans(tl.load(entry, is_written, 0.0))) * scale
        values = tl.load(entry + KEY_HEADS * DIM, is_written, 0.0)
        peak, total, mixed = _mix(peak, total, mixed, scores, index[None, :] <= last_seen[:, None], values)

    total = tl.where(total == 0, 1.0, total)  # a span may lie wholly after a tile's first rows
    part = query * splits + tl.program_id(2)
    tl.store(output + part[:, None] * DIM + column, mixed / total[:, None], is_query)
    if log_weights is not None:
        tl.store(log_weights + part, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_weights: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    splits: int,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    query, exists, _, keys, span = _tile(tiles, splits, KEY_HEADS, GROUP, HEIGHT, BLOCK_KEYS)
    if keys == 0:
        return
    column = tl.arange(0, BLOCK_DIM)[None, :]
    is_query = exists[:, None] & (column < DIM)
    peak = tl.full([HEIGHT], _NO_SCORE, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    mixed = tl.zeros([HEIGHT, BLOCK_DIM], tl.float32)
    for split in range(tl.cdiv(keys, span)):
        part = query * splits + split
        log_weight = tl.load(log_weights + part, exists, 0.0)
        new_peak = tl.maximum(peak, log_weight)
        weight, fading = tl.exp2(log_weight - new_peak), tl.exp2(peak - new_peak)
        own = tl.load(parts + part[:, None] * DIM + column, is_query, 0.0)
        mixed = mixed * fading[:, None] + own * weight[:, None]
        peak, total = new_peak, total * fading + weight
    tl.store(output + query[:, None] * DIM + column, mixed / total[:, None], is_query)


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, heads: int, queries: Segments, keys: Segments
) -> Tensor:
    """All are [rows, heads * head_dim]. A row of no segment gets anything.

    A program takes one head of a block of rows, which may belong to several segments. So the launch depends
    on the number of rows alone, and one graph serves any segments.
    """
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
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row, in_head = first_row + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :] < DIM
    column = tl.program_id(1) * DIM + tl.arange(0, BLOCK_DIM)[None, :]
    own = tl.load(segments + row, row < rows, -1)
    q = tl.load(queries + row * query_stride + column, (own >= 0) & in_head, 0.0)
    target = output + row * tl.num_programs(1) * DIM + column
    # One segment at a time: a weight of 0 would not keep another segment's NaN out.
    for segment in range(tl.maximum(tl.load(segments + first_row), 0), tl.max(own) + 1):
        peak = tl.full([BLOCK_ROWS], _NO_SCORE, tl.float32)
        total = tl.zeros([BLOCK_ROWS], tl.float32)
        mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
        end = tl.load(key_offsets + segment + 1)
        for start in range(tl.load(key_offsets + segment), end, BLOCK_KEYS):
            index = start + tl.arange(0, BLOCK_KEYS)
            is_key, place = (index < end)[:, None] & in_head, index.to(tl.int64)[:, None]
            scores = tl.dot(q, tl.trans(tl.load(keys + place * key_stride + column, is_key, 0.0))) * scale
            v = tl.load(values + place * value_stride + column, is_key, 0.0)
            peak, total, mixed = _mix(peak, total, mixed, scores, (index < end)[None, :], v)
        tl.store(target, mixed / total[:, None], (own == segment) & in_head)
