"""A decoder layer: a mixer, a feed-forward, and what the mixer caches. Llama's is the default.

Both halves take rows [rows, width] and a residual, and give their result plus that residual. They use only
the back end's ops, so that they can be recorded, and their result is whole on every tensor rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.mlp import Mlp
from foveal.layers.weights import Weights
from foveal.lora.sites import Cut
from foveal.ops.backend import (
    CAUSAL,
    AttentionKind,
    Backend,
    Batch,
    Heads,
    Norm,
    Packed,
    RotaryTable,
    StateShape,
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
    cache_spec: FullAttentionSpec | StateShape | None  # the second is that of a recurrent op
    takes_input: Callable[[Backend, Tensor, Tensor], Tensor] | None = None
    """Called last, as (ops, x, this layer's rows of `Batch.layer_inputs`)."""


def llama_layer(config: DecoderConfig, weights: Weights) -> Layer:
    """Tensor ranks divide its heads and its inner width, and sum their results."""
    attention = Attention(config, weights)
    return layer_around(attention, attention.cache_spec, config, weights)


def layer_around(
    mixer: Mixer, cache_spec: FullAttentionSpec | StateShape, config: DecoderConfig, weights: Weights
) -> Layer:
    """With a gated MLP, and with whatever norm and scale the config puts after each half."""
    names, scale, mlp = config.names, config.branch_scale, GatedMlp(config, weights)
    if not (names.mixer_output_norm or names.mlp_output_norm) and scale == 1:
        return Layer(mixer, mlp, cache_spec)
    after = replace(config, eps=config.output_eps or config.eps)
    mixer_norm = named_norm(after, weights, names.mixer_output_norm)
    mlp_norm = named_norm(after, weights, names.mlp_output_norm)

    def added(ops: Backend, y: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if scale == 1:
            return ops.rowwise(y, norm=norm, residual=residual)
        return ops.rowwise(ops.rowwise(y, norm=norm, scale=scale), residual=residual)

    return Layer(
        lambda ops, x, batch, cache, residual: added(
            ops, mixer(ops, x, batch, cache, None), mixer_norm, residual
        ),
        lambda ops, x, residual: added(ops, mlp(ops, x, None), mlp_norm, residual),
        cache_spec,
    )


MakeLayer: TypeAlias = Callable[[Weights], Layer]


def layers_by_type(
    types: Sequence[str],
    configs: Mapping[str, DecoderConfig],
    make: Callable[[DecoderConfig, Weights], Layer] = llama_layer,
) -> list[MakeLayer]:
    """`types` is a config's `layer_types`, and `configs` has the settings of each type."""
    if unknown := set(types) - configs.keys():
        raise CheckpointError(f"layer_types has {min(unknown)!r}, which this decoder does not support.")
    return [partial(make, configs[name]) for name in types]


def named_norm(config: DecoderConfig, weights: Weights, name: str) -> Norm | None:
    """None for the empty name."""
    if not name:
        return None
    norm = weights.rms_norm(name, config.width, config.eps, config.norm_offset)
    return replace(norm, centered=config.centered_norms)


class Attention:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        """`weights` has `self_attn` and the norm before it."""
        width, heads, eps, scope = config.width, config.heads, config.eps, weights["self_attn"]
        self._shard = shard = weights.shard
        kind, offset, names = config.attention, config.norm_offset, config.names
        self.cache_spec = FullAttentionSpec(shard.heads(heads), config.rotary, kind)
        query_width, key_width = heads.query * heads.dim, heads.key_value * heads.dim
        queries, keys = (shard.part(count, heads.dim) for count in (heads.query, heads.key_value))
        self._norm = named_norm(config, weights, names.mixer_norm)
        cached = "" if kind.source is not None else "k" if kind.keys_are_values else "kv"
        each = heads.dim * (2 if kind.gated else 1)
        qkv = {"q_proj": heads.query * each} | {f"{name}_proj": key_width for name in cached}
        cut = Cut([shard.part(heads.query, each), *[keys] * len(cached)])
        projections = scope.of_sensitive() if config.qkv_bias else scope
        self._qkv = projections.cut(qkv, width, cut, bias=config.qkv_bias)
        self._query_norm = self._key_norm = None
        if config.qk_norm:

            def head_norm(name: str) -> Norm:
                """One without a name has no weight."""
                return (
                    scope.rms_norm(name, heads.dim, eps, offset) if name else scope.plain_norm(heads.dim, eps)
                )

            norm = head_norm(names.query_norm)
            self._query_norm = replace(norm, weight=norm.weight * config.query_gain)
            self._key_norm = head_norm(names.key_norm) if cached else None
        self._output = scope.cut(
            {names.attention_output: width}, query_width, Cut([slice(None)], queries), bias=config.output_bias
        )

    def __call__(
        self, ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None
    ) -> Tensor:
        return self.projected(ops, self.attended(ops, x, batch, cache), residual)

    def attended(self, ops: Backend, x: Tensor, batch: Batch, cache: Packed) -> Tensor:
        """The outputs of this rank's heads."""
        qkv = ops.linear(x, self._qkv, norm=self._norm)
        spec = self.cache_spec
        return ops.paged_attention(qkv, cache, spec.heads, batch, self._query_norm, self._key_norm, spec.kind)

    def projected(self, ops: Backend, attended: Tensor, residual: Tensor | None) -> Tensor:
        return self._shard.summed(ops.linear(attended, self._output, residual=self._shard.once(residual)))


class GatedMlp:
    def __init__(
        self, config: DecoderConfig, weights: Weights, norm: str | None = None, mlp: str | None = None
    ) -> None:
        """`norm` and `mlp` name modules of `weights`, in place of those that the config names."""
        width, inner, bias, names = config.width, config.inner_width, config.mlp_bias, config.names
        self._shard, scope = weights.shard, weights[mlp or names.mlp]
        own = weights.shard.part(inner)
        self.own_part = Mlp(
            norm=named_norm(config, weights, norm or names.mlp_norm),
            first=scope.cut({names.gate: inner}, width, Cut([own]), bias=bias),
            activation=config.activation,
            up=scope.cut({names.up: inner}, width, Cut([own]), bias=bias),
            last=scope.of_sensitive().cut({names.down: width}, inner, Cut([slice(None)], own), bias=bias),
        )

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._shard.summed(self.own_part(ops, x, self._shard.once(residual)))


def with_output_norm(mixer: Mixer, norm: Norm) -> Mixer:
    """Normalises the mixer's result before the residual is added."""
    return lambda ops, x, batch, cache, residual: ops.rowwise(
        mixer(ops, x, batch, cache, None), norm=norm, residual=residual
    )
