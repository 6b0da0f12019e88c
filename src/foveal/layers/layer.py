"""A decoder layer: a mixer, a feed-forward, and what the mixer caches. Llama's is the default.

Both halves take rows [rows, width] and a residual, and give their result plus that residual. They use only
the back end's ops, so that they can be recorded, and their result is whole on every tensor rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch import Tensor

from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.mlp import Mlp
from foveal.layers.weights import Weights
from foveal.lora.sites import Cut
from foveal.ops.backend import (
    CAUSAL,
    AttentionKind,
    Backend,
    Batch,
    DeltaShape,
    Heads,
    Norm,
    Packed,
    RotaryTable,
)

Mixer: TypeAlias = Callable[[Backend, Tensor, Batch, Packed, Tensor | None], Tensor]
"""Called as (ops, x, batch, cache, residual). Only through the cache may one row affect another."""
FeedForward: TypeAlias = Callable[[Backend, Tensor, Tensor | None], Tensor]
"""Called as (ops, x, residual)."""


@dataclass(frozen=True)
class FullAttentionSpec:
    """The cache of `ops.paged_attention`: a key and a value for every token, in pages."""

    heads: Heads  # that this rank holds
    rotary: RotaryTable  # whose rotation the mixer's batch has
    kind: AttentionKind = CAUSAL  # a window is a mask over the same pages

    def __post_init__(self) -> None:
        if (size := self.rotary.dim + self.kind.unrotated) != self.heads.dim:
            raise ValueError(f"A rotary table for heads of {size} cannot turn heads of {self.heads.dim}.")

    def new_cache(self, ops: Backend, pages: int) -> Packed:
        return ops.new_cache(pages, self.heads)

    def page_bytes(self, ops: Backend) -> int:
        return ops.page_bytes(self.heads) if self.kind.source is None else 0


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    cache_spec: FullAttentionSpec | DeltaShape | None  # the second is that of `ops.gated_delta`
    takes_input: Callable[[Backend, Tensor, Tensor], Tensor] | None = None
    """Called last, as (ops, x, this layer's rows of `Batch.layer_inputs`)."""


def llama_layer(config: DecoderConfig, weights: Weights) -> Layer:
    """Tensor ranks divide its heads and its inner width, and sum their results."""
    attention = Attention(config, weights)
    return Layer(attention, GatedMlp(config, weights), attention.cache_spec)


class Attention:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        """`weights` has `input_layernorm` and `self_attn`."""
        width, heads, eps, scope = config.width, config.heads, config.eps, weights["self_attn"]
        self._shard = shard = weights.shard
        kind, offset = config.attention, config.norm_offset
        self.cache_spec = FullAttentionSpec(shard.heads(heads), config.rotary, kind)
        query_width, key_width = heads.query * heads.dim, heads.key_value * heads.dim
        queries, keys = (shard.part(count, heads.dim) for count in (heads.query, heads.key_value))
        self._norm = weights.rms_norm("input_layernorm", width, eps, offset)
        cached = "" if kind.source is not None else "k" if kind.keys_are_values else "kv"
        each = heads.dim * (2 if kind.gated else 1)
        qkv = {"q_proj": heads.query * each} | {f"{name}_proj": key_width for name in cached}
        cut = Cut([shard.part(heads.query, each), *[keys] * len(cached)])
        self._qkv = scope.cut(qkv, width, cut, bias=config.qkv_bias)
        self._query_norm = self._key_norm = None
        if config.qk_norm:
            norm = scope.rms_norm("q_norm", heads.dim, eps, offset)
            self._query_norm = replace(norm, weight=norm.weight * config.query_gain)
            self._key_norm = scope.rms_norm("k_norm", heads.dim, eps, offset) if cached else None
        self._output = scope.cut(
            {"o_proj": width}, query_width, Cut([slice(None)], queries), bias=config.output_bias
        )

    def __call__(
        self, ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None
    ) -> Tensor:
        qkv = ops.linear(x, self._qkv, norm=self._norm)
        spec = self.cache_spec
        attended = ops.paged_attention(
            qkv, cache, spec.heads, batch, self._query_norm, self._key_norm, spec.kind
        )
        return self._shard.summed(ops.linear(attended, self._output, residual=self._shard.once(residual)))


class GatedMlp:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        norm: str = "post_attention_layernorm",
        mlp: str = "mlp",
    ) -> None:
        """`weights` has the modules that `norm` and `mlp` name."""
        width, inner, bias, scope = config.width, config.inner_width, config.mlp_bias, weights[mlp]
        self._shard = weights.shard
        own = weights.shard.part(inner)
        self.own_part = Mlp(
            norm=weights.rms_norm(norm, width, config.eps, config.norm_offset),
            first=scope.cut({"gate_proj": inner}, width, Cut([own]), bias=bias),
            activation=config.activation,
            up=scope.cut({"up_proj": inner}, width, Cut([own]), bias=bias),
            last=scope.of_down().cut({"down_proj": width}, inner, Cut([slice(None)], own), bias=bias),
        )

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._shard.summed(self.own_part(ops, x, self._shard.once(residual)))


def with_output_norm(mixer: Mixer, norm: Norm) -> Mixer:
    """Normalises the mixer's result before the residual is added."""
    return lambda ops, x, batch, cache, residual: ops.rowwise(
        mixer(ops, x, batch, cache, None), norm=norm, residual=residual
    )
