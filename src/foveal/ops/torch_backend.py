"""The ops in plain PyTorch. This back end defines what is correct, and runs on any device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from foveal.core.step import PAGE_TOKENS
from foveal.ops import torch_delta
from foveal.ops.backend import (
    CAUSAL,
    Activation,
    AttentionKind,
    Backend,
    Batch,
    DeltaRule,
    DeltaShape,
    Experts,
    Heads,
    Linear,
    LowRank,
    Norm,
    RotaryTable,
    StateShape,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.weight_bytes = dtype.itemsize

    def pack(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.to(self.device, self.dtype) for part in parts])

    def pack_adapter(self, updates: Mapping[int, LowRank]) -> dict[int, LowRank]:
        return {
            site: LowRank(
                self.pack(shrink), self.pack(expand), None if scale is None else scale.to(self.device)
            )
            for site, (shrink, expand, scale) in updates.items()
        }

    def new_cache(self, pages: int, heads: Heads) -> Tensor:
        shape = (pages * PAGE_TOKENS, 2, heads.key_value, heads.dim)  # a key and a value in each slot
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def page_bytes(self, heads: Heads) -> int:
        return PAGE_TOKENS * 2 * heads.key_value * heads.dim * self.dtype.itemsize

    def new_states(self, slots: int, shape: StateShape) -> Tensor:
        return torch.empty(slots, _state_floats(shape), device=self.device, dtype=torch.float32)

    def state_bytes(self, shape: StateShape) -> int:
        return _state_floats(shape) * torch.float32.itemsize

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return self.take_rows(table, ids)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centered:
            y = functional.layer_norm(x.float(), norm.weight.shape, norm.weight, None, norm.eps)
        else:
            y = functional.rms_norm(x.float(), list(norm.weight.shape), norm.weight, norm.eps)
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def rowwise(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Tensor:
        y = x if norm is None else self.norm(x, norm)
        y = y if activation is None else _ACTIVATIONS[activation](y)
        y = y if factor is None else y * factor
        y = (y if residual is None else y + residual) * scale
        return torch.tanh(y / cap) * cap if cap else y

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        gates, ups = x.chunk(2, dim=1)
        return _ACTIVATIONS[activation](gates) * ups

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        up: Linear | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if norm is not None:
            x = self.norm(x, norm)
        y = self._product(x, layer)
        if activation is not None:
            y = _ACTIVATIONS[activation](y)
        if up is not None:
            y = y * self._product(x, up)
        return y if residual is None else y + residual

    def _product(self, x: Tensor, layer: Linear) -> Tensor:
        self._may_pause()
        y = self._matmul(x, layer)
        for first, length, adapter in self._adapted:
            if (update := adapter.get(layer.site)) is not None:
                rows = y[first : first + length]
                rows += x[first : first + length] @ update.shrink.T @ update.expand.T
                if update.scale is not None:  # it leaves the bias as it is
                    rows += (rows if layer.bias is None else rows - layer.bias) * (update.scale - 1)
        return y

    def _matmul(self, x: Tensor, layer: Linear) -> Tensor:
        return functional.linear(x, layer.weight, layer.bias)

    def rotation(self, positions: Tensor, table: RotaryTable) -> Tensor:
        angles = positions[table.axes].T.float() * table.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(self.device)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        rotation: Tensor | None = None,
    ) -> Tensor:
        self._may_pause()
        query, key, value = (torch.unflatten(x, 1, (heads, -1)) for x in (query, key, value))
        if rotation is not None:
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        segments = zip(
            torch.split(query, list(query_lengths)),
            torch.split(key, list(key_lengths)),
            torch.split(value, list(key_lengths)),
            strict=True,
        )
        return torch.cat([_attend(*segment) for segment in segments])

    def paged_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        heads: Heads,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        kind: AttentionKind = CAUSAL,
    ) -> Tensor:
        def prepared(x: Tensor, norm: Norm | None) -> Tensor:
            x = x if norm is None else self.norm(x, norm)
            turned, passed = x[..., : heads.dim - kind.unrotated], x[..., heads.dim - kind.unrotated :]
            if kind.adjacent_pairs:  # queries and keys are both reordered, so their products stay
                turned = torch.cat([turned[..., ::2], turned[..., 1::2]], dim=-1)
            turned = _rotate(turned, *batch.rotations.values())
            return torch.cat([turned, passed], dim=-1) if kind.unrotated else turned

        blocks, stride = torch.unflatten(qkv, 1, (-1, heads.dim)), 2 if kind.gated else 1
        queries, rest = blocks[:, : stride * heads.query], blocks[:, stride * heads.query :]
        query = prepared(queries[:, ::stride], query_norm)
        if kind.source is None:
            key, value = rest[:, : heads.key_value], rest[:, -heads.key_value :]
            value = value if kind.value_norm is None else self.norm(value, kind.value_norm)
            entries = torch.stack([prepared(key, key_norm), value], dim=1)
        outputs, row = [], 0
        for sequence, (start, count, pages) in enumerate(
            zip(batch.starts, batch.counts, batch.pages, strict=True)
        ):
            indices = torch.arange(start + count, device=self.device)
            page_table = torch.tensor(pages, device=self.device)
            slots = page_table[indices // PAGE_TOKENS] * PAGE_TOKENS + indices % PAGE_TOKENS
            if kind.source is None:
                cache[slots[start:]] = entries[row : row + count]
            keys, values = cache[slots].unbind(1)
            visible = indices[start:, None] >= indices
            for first, end in batch.spans[sequence] if kind.sees_spans and batch.spans else ():
                visible[first - start : end - start, :end] = True
            if kind.window:
                visible &= indices[start:, None] - kind.window < indices
            outputs.append(_attend(query[row : row + count], keys, values, visible))
            row += count
        output = torch.cat(outputs)
        return output * torch.sigmoid(queries[:, 1::2]).flatten(1) if kind.gated else output

    def gated_delta(self, x: Tensor, steps: Tensor, states: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
        both = torch.cat([x, steps], dim=1).float()
        sequences = zip(torch.split(both, list(batch.counts)), batch.starts, batch.states, strict=True)
        read = torch.cat(
            [torch_delta.advance(rows, start, slots, states, rule) for rows, start, slots in sequences]
        )
        gates = x[:, rule.shape.channels :]
        return (self.norm(read, rule.norm).flatten(1) * functional.silu(gates.float())).to(x.dtype)

    def short_convolution(self, x: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Tensor:
        input_gates, output_gates, values = x.float().chunk(3, dim=1)
        gated, kept, mixed = torch.split(input_gates * values, list(batch.counts)), len(taps) - 1, []
        for rows, start, slots in zip(gated, batch.starts, batch.states, strict=True):
            earlier = states[slots.source] if start else states.new_zeros(states.shape[1])
            inputs = torch.cat([earlier.view(kept, -1), rows])
            mixed.append((inputs.unfold(0, len(taps), 1) * taps.T).sum(dim=-1))
            for position, slot in slots.saves:
                states[slot] = inputs[position - start :][:kept].flatten()
        return (output_gates * torch.cat(mixed)).to(x.dtype)

    def moe(
        self, x: Tensor, experts: Experts, scores: Tensor, shared: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        best, chosen = scores[:, : len(experts.weights)].float().sort(dim=1, descending=True, stable=True)
        shares, chosen = best[:, : experts.chosen].softmax(dim=1), chosen[:, : experts.chosen]
        shares = shares if experts.scales is None else shares * experts.scales[chosen]
        x, total = self.norm(x, experts.norm), torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            gate, up, down = map(Linear, experts.weights[expert])
            inner = _ACTIVATIONS[experts.activation](self._matmul(x[rows], gate)) * self._matmul(x[rows], up)
            total[rows] += self._matmul(inner, down) * shares[rows, ranks, None]
        if shared is not None:
            total += torch.sigmoid(scores[:, -1:]) * shared
        return (total if residual is None else total + residual).to(x.dtype)


def _state_floats(shape: StateShape) -> int:
    return torch_delta.state_floats(shape) if isinstance(shape, DeltaShape) else shape.state_floats


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x: [rows, heads, head_dim], in which dimension i pairs with i + head_dim / 2."""
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    """From [rows, heads, head_dim] each to [rows, heads * head_dim]."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return output[0].transpose(0, 1).flatten(1)
