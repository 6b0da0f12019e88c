"""The kernels that take each row alone: norms, gates, rotation, and writing to the cache.

They compute in float32. Offsets are int64, as a cache or a tower's activations can pass 2**31 elements.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.ops.backend import Activation, Heads, Norm

_BLOCK = 2048  # elements for each program


def norm(x: Tensor, norm: Norm) -> Tensor:
    rows, width = x.shape
    output, block_width = x.new_empty(rows, width), triton.next_power_of_2(width)
    block_rows = max(1, _BLOCK // block_width)
    _norm[(triton.cdiv(rows, block_rows),)](
        x,
        norm.weight,
        norm.bias,
        output,
        rows,
        x.stride(0),
        norm.eps,
        WIDTH=width,
        CENTERED=norm.centered,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_warps=4 if block_width <= _BLOCK else 8,
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _norm(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    rows: int,
    stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(inputs + row * stride + column, inside, 0.0).to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * tl.load(weight + column, column < WIDTH, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(output + row * WIDTH + column, y, inside)


def finish(y: Tensor, activation: Activation | None, up: Tensor | None, residual: Tensor | None) -> Tensor:
    """Makes `y` into activation(y) * up + residual. All are contiguous."""
    _finish[(triton.cdiv(y.numel(), _BLOCK),)](
        y, up, residual, y.numel(), ACTIVATION=activation or "", BLOCK=_BLOCK, num_warps=8
    )
    return y


@triton.jit
def _finish(
    values: tl.tensor,
    up: tl.tensor,
    residual: tl.tensor,
    size: tl.int64,  # Triton takes `int` for 32 bits
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    y = tl.load(values + index, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        y *= _sigmoid(y)
    elif ACTIVATION == "quick_gelu":
        y *= _sigmoid(1.702 * y)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh z) / 2 = sigmoid 2z
        y *= _sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * y)
    if up is not None:
        y *= tl.load(up + index, inside, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + index, inside, 0.0).to(tl.float32)
    tl.store(values + index, y, inside)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # which cannot overflow
    return tl.where(x >= 0, 1.0, small) / (1 + small)


def rotate(x: Tensor, heads: int, rotation: Tensor) -> Tensor:
    """x: [rows, heads * head_dim], in which dimension i of a head pairs with i + head_dim / 2."""
    return _rotate_heads(x, rotation, Heads(heads, 0, x.shape[1] // heads))


def rotate_and_cache(
    qkv: Tensor,
    rotation: Tensor,
    heads: Heads,
    query_norm: Norm | None,
    key_norm: Norm | None,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """Gives the queries. Keys and values go to their rows' slots, unless those are negative."""
    if any(each and (each.centered or each.bias is not None) for each in (query_norm, key_norm)):
        raise ValueError("Queries and keys can only take an RMS norm.")
    return _rotate_heads(qkv, rotation, heads, query_norm, key_norm, cache, slots)


def _rotate_heads(
    x: Tensor,
    rotation: Tensor,
    heads: Heads,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    cache: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    queries = torch.empty(len(x), heads.query * heads.dim, dtype=x.dtype, device=x.device)
    block_half = triton.next_power_of_2(heads.dim // 2)
    block_heads = max(1, _BLOCK // 2 // block_half)
    _rotate[(triton.cdiv(len(x) * (heads.query + 2 * heads.key_value), block_heads),)](
        x,
        rotation,
        query_norm and query_norm.weight,
        key_norm and key_norm.weight,
        queries,
        cache,
        slots,
        len(x),
        x.stride(0),
        query_norm.eps if query_norm else 0.0,
        key_norm.eps if key_norm else 0.0,
        QUERY_HEADS=heads.query,
        KEY_HEADS=heads.key_value,
        HALF=heads.dim // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=block_half,
    )
    return queries


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    inputs: tl.tensor,
    rotation: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    rows: int,
    stride: int,
    query_eps: float,
    key_eps: float,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A row's heads are its queries, its keys and its values. `a` and `b` are the halves of each."""
    index = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row, head = index // (QUERY_HEADS + 2 * KEY_HEADS), index % (QUERY_HEADS + 2 * KEY_HEADS)
    column = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (row < rows) & (column < HALF)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KEY_HEADS
    source = inputs + row * stride + head * 2 * HALF + column
    a, b = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        a, b = _normed(a, b, is_query, query_weight, query_eps, column, HALF)
    if key_weight is not None:
        a, b = _normed(a, b, ~is_query & ~is_value, key_weight, key_eps, column, HALF)
    angle = rotation + row * 2 * HALF + column
    cos, sin = tl.load(angle, inside & ~is_value, 1.0), tl.load(angle + HALF, inside & ~is_value, 0.0)
    a, b = a * cos - b * sin, b * cos + a * sin

    target = queries + (row * QUERY_HEADS + head) * 2 * HALF + column
    tl.store(target, a, inside & is_query)
    tl.store(target + HALF, b, inside & is_query)
    if cache is not None:
        slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
        entry = cache + (slot * 2 * KEY_HEADS + head - QUERY_HEADS) * 2 * HALF + column
        is_kept = inside & ~is_query & (slot >= 0)
        tl.store(entry, a, is_kept)
        tl.store(entry + HALF, b, is_kept)


@triton.jit
def _normed(
    a: tl.tensor,
    b: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: float,
    column: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
    return (
        tl.where(chosen, a * scale * tl.load(weight + column, column < HALF, 0.0), a),
        tl.where(chosen, b * scale * tl.load(weight + HALF + column, column < HALF, 0.0), b),
    )
