"""A decoder layer: a mixer, a feed-forward, and what the mixer caches. Llama's is the default.

Both halves take rows [rows, width] and a residual, and give their result plus that residual. They use only
the back end's ops, so that they can be recorded, and their result is whole on every tensor rank.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from torch import Tensor

from foveal.layers.mlp import Mlp
from foveal.layers.weights import Weights
from foveal.lora.sites import Cut
from foveal.ops.backend import Backend, Batch, Heads, Packed, RotaryTable

if TYPE_CHECKING:
    from foveal.layers.decoder import DecoderConfig

Mixer: TypeAlias = Callable[[Backend, Tensor, Batch, Packed, Tensor | None], Tensor]
"""Called as (ops, x, batch, cache, residual). Only through the cache may one row affect another."""
FeedForward: TypeAlias = Callable[[Backend, Tensor, Tensor | None], Tensor]
"""Called as (ops, x, residual)."""


@dataclass(frozen=True)
class FullAttentionSpec:
    """The cache of `ops.paged_attention`: a key and a value for every token, in pages."""

    heads: Heads  # that this rank holds
    rotary: RotaryTable  # which gives the mixer's `batch.rotation`

    def __post_init__(self) -> None:
        if (size := self.rotary.dim) != self.heads.dim:
            raise ValueError(f"A rotary table for heads of {size} cannot turn heads of {self.heads.dim}.")

    def new_cache(self, ops: Backend, pages: int) -> Packed:
        return ops.new_cache(pages, self.heads)

    def page_bytes(self, ops: Backend) -> int:
        return ops.page_bytes(self.heads)


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    cache_spec: FullAttentionSpec | None


def llama_layer(config: "DecoderConfig", weights: Weights) -> Layer:
    """Tensor ranks divide its heads and its inner width, and sum their results."""
    attention = Attention(config, weights)
    return Layer(attention, GatedMlp(config, weights), attention.cache_spec)


class Attention:
    def __init__(self, config: "DecoderConfig", weights: Weights) -> None:
        """`weights` has `input_layernorm` and `self_attn`."""
        width, heads, eps, scope = config.width, config.heads, config.eps, weights["self_attn"]
        self._shard = shard = weights.shard
        self.cache_spec = FullAttentionSpec(shard.heads(heads), config.rotary)
        query_width, key_width = heads.query * heads.dim, heads.key_value * heads.dim
        queries, keys = (shard.part(count, heads.dim) for count in (heads.query, heads.key_value))
        self._norm = weights.rms_norm("input_layernorm", width, eps)
        qkv = {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}
        self._qkv = scope.cut(qkv, width, Cut([queries, keys, keys]), bias=config.qkv_bias)
        qk_norms = ("q_norm", "k_norm") if config.qk_norm else ()
        self._qk_norms = [scope.rms_norm(name, heads.dim, eps) for name in qk_norms]
        self._output = scope.cut(
            {"o_proj": width}, query_width, Cut([slice(None)], queries), bias=config.output_bias
        )

    def __call__(
        self, ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None
    ) -> Tensor:
        qkv = ops.linear(x, self._qkv, norm=self._norm)
        attended = ops.paged_attention(qkv, cache, self.cache_spec.heads, batch, *self._qk_norms)
        return self._shard.summed(ops.linear(attended, self._output, residual=self._shard.once(residual)))


class GatedMlp:
    def __init__(self, config: "DecoderConfig", weights: Weights) -> None:
        """`weights` has `post_attention_layernorm` and `mlp`."""
        width, inner, bias, scope = config.width, config.inner_width, config.mlp_bias, weights["mlp"]
        self._shard = weights.shard
        own = weights.shard.part(inner)
        self._mlp = Mlp(
            norm=weights.rms_norm("post_attention_layernorm", width, config.eps),
            first=scope.cut({"gate_proj": inner}, width, Cut([own]), bias=bias),
            activation=config.activation,
            up=scope.cut({"up_proj": inner}, width, Cut([own]), bias=bias),
            last=scope.cut({"down_proj": width}, inner, Cut([slice(None)], own), bias=bias),
        )

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._shard.summed(self._mlp(ops, x, self._shard.once(residual)))
