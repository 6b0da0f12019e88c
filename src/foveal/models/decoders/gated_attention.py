"""Attention whose output is scaled by the sigmoid of a projection of its own."""

import torch
from torch import Tensor

from foveal.layers.decoder import DecoderConfig
from foveal.layers.layer import Attention, Layer, layer_around, named_norm
from foveal.layers.weights import Weights
from foveal.lora.sites import Cut
from foveal.ops.backend import Backend, Batch, Linear, Packed


def gated_layer(config: DecoderConfig, weights: Weights, *, name: str, per_head: bool) -> Layer:
    """The projection gives a gate for each value, or else one for each head."""
    attention, heads = Attention(config, weights), config.heads
    norm = named_norm(config, weights, config.names.mixer_norm)
    each = 1 if per_head else heads.dim
    own = Cut([weights.shard.part(heads.query, each)])
    gate = weights["self_attn"].cut({name: heads.query * each}, config.width, own, bias=False)
    spread = None
    if per_head:  # as a product, since a recording cannot repeat columns
        repeats = torch.eye(attention.cache_spec.heads.query).repeat_interleave(heads.dim, dim=0)
        spread = Linear(weights.backend.pack(repeats))

    def mixer(ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None) -> Tensor:
        # sigmoid(g) = (1 + tanh(g / 2)) / 2
        tanh = ops.rowwise(ops.linear(x, gate, norm=norm), scale=0.5, cap=1.0)
        tanh = ops.linear(tanh, spread) if spread else tanh
        attended = attention.attended(ops, x, batch, cache)
        gated = ops.rowwise(tanh, factor=attended, residual=attended, scale=0.5)
        return attention.projected(ops, gated, residual)

    return layer_around(mixer, attention.cache_spec, config, weights)
