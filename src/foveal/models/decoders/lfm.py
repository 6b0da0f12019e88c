"""LFM2 and LFM3: gated short convolutions, with attention in every few layers."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED, Names
from foveal.layers.layer import Layer, layer_around, layers_by_type, llama_layer, named_norm
from foveal.layers.rotary import layer_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.lora.sites import Cut
from foveal.models.decoders.gated_attention import gated_layer
from foveal.ops.backend import Backend, Batch, ConvolutionShape, Packed

_CONVOLUTION = "conv"
_NAMES = Names(
    mixer_norm="operator_norm",
    mlp_norm="ffn_norm",
    final_norm="embedding_norm",
    mlp="feed_forward",
    gate="w1",
    up="w3",
    down="w2",
)
_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "tie_word_embeddings": True,
}


def _convolution_layer(text: Json, config: DecoderConfig, weights: Weights) -> Layer:
    """Tensor ranks divide its channels."""
    if text.get("conv_bias"):
        raise CheckpointError("conv_bias is not supported.")
    width, shard, scope = config.width, weights.shard, weights[_CONVOLUTION]
    own = shard.part(width)
    thirds = torch.arange(3 * width).view(3, width)[:, own].flatten()
    norm = named_norm(config, weights, config.names.mixer_norm)
    first = scope.cut({"in_proj": 3 * width}, width, Cut([thirds]), bias=False)
    taps = scope.float32("conv.weight", width, 1, text["conv_L_cache"])[own, 0].T.contiguous()
    last = scope.cut({"out_proj": width}, width, Cut([slice(None)], own), bias=False)

    def mixer(ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None) -> Tensor:
        mixed = ops.short_convolution(ops.linear(x, first, norm=norm), taps, cache, batch)
        return shard.summed(ops.linear(mixed, last, residual=shard.once(residual)))

    return layer_around(mixer, ConvolutionShape(taps.shape[1], len(taps)), config, weights)


def _inner_width(text: Json) -> int:
    """LFM2's config states it before it is cut to two thirds and rounded."""
    width: int = text.get("block_ff_dim", text["intermediate_size"])
    if not text["block_auto_adjust_ff_dim"]:
        return width
    width = int(2 * width / 3)
    if (factor := text["block_ffn_dim_multiplier"]) is None:
        return width
    step: int = text["block_multiple_of"]
    return -(-int(factor * width) // step) * step


def lfm2(text: Json, body: Weights, head: Weights) -> Decoder:
    text = {**_DEFAULTS, **text}
    config = replace(
        DecoderConfig.parse(text),
        inner_width=_inner_width(text),
        eps=text["norm_eps"],
        tied=text.get("tie_embedding", text["tie_word_embeddings"]),
        qk_norm=True,
        names=_NAMES._replace(query_norm="q_layernorm", key_norm="k_layernorm", attention_output="out_proj"),
    )
    attending = range(config.depth) if text.get("full_attn_idxs") is None else text["full_attn_idxs"]
    types = text.get("layer_types") or [
        GLOBAL if i in attending else _CONVOLUTION for i in range(config.depth)
    ]
    return _decoder(text, types, {GLOBAL: config}, body, head)


def lfm3(text: Json, body: Weights, head: Weights) -> Decoder:
    names = _NAMES
    if text["use_sandwich_norm"]:
        names = names._replace(mixer_output_norm="post_operator_norm", mlp_output_norm="post_ffn_norm")
    base = DecoderConfig.parse({**text, "rope_parameters": None})
    base = replace(base, eps=text["norm_eps"], qk_norm=True, names=names)
    configs = {
        name: replace(base, rotary=layer_rotary(text["rope_parameters"][name], base.heads.dim))
        for name in (GLOBAL, WINDOWED)
    }
    configs[WINDOWED] = configs[WINDOWED].through_window(text["sliding_window"])
    return _decoder(text, text["layer_types"], configs, body, head)


def _decoder(
    text: Json, types: list[str], configs: dict[str, DecoderConfig], body: Weights, head: Weights
) -> Decoder:
    config = configs[GLOBAL]
    gated = partial(gated_layer, name="g_proj", per_head=True)
    attending = layers_by_type(
        types, {**configs, _CONVOLUTION: config}, gated if text.get("use_attention_gate") else llama_layer
    )
    layers = [
        partial(_convolution_layer, text, config) if name == _CONVOLUTION else make
        for name, make in zip(types, attending, strict=True)
    ]
    return Decoder(config, body, head, layers)
