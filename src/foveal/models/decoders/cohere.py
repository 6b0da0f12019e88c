"""Cohere's decoders, in whose layers attention and the MLP read the same input side by side."""

from dataclasses import replace

from torch import Tensor

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED, Names
from foveal.layers.layer import Attention, GatedMlp, Layer, layers_by_type
from foveal.layers.rotary import interleaved_axes, layer_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import AttentionKind, Backend, Batch, Packed


def _layer(config: DecoderConfig, weights: Weights) -> Layer:
    attention, mlp = Attention(config, weights), GatedMlp(config, weights)

    def both(ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None) -> Tensor:
        return mlp(ops, x, attention(ops, x, batch, cache, residual))

    return Layer(both, lambda ops, x, residual: x, attention.cache_spec)


def _config(text: Json) -> DecoderConfig:
    return replace(
        DecoderConfig.parse(text),
        eps=text["layer_norm_eps"],
        centered_norms=True,
        names=Names(mlp_norm="input_layernorm"),
        logit_scale=text["logit_scale"] or 1.0,
    )


def cohere2(text: Json, body: Weights, head: Weights) -> Decoder:
    """Only its windowed layers turn."""
    config = replace(_config(text), attention=AttentionKind(adjacent_pairs=True))
    configs = {
        WINDOWED: config.through_window(text["sliding_window"]),
        GLOBAL: replace(config, rotary=layer_rotary(None, config.heads.dim)),
    }
    return Decoder(config, body, head, layers_by_type(text["layer_types"], configs, _layer))


def cohere_compass(text: Json, body: Weights, head: Weights) -> Decoder:
    base, configs = _config({**text, "rope_parameters": None}), {}
    for name in {GLOBAL, WINDOWED}.intersection(text["layer_types"]):
        rope = text["rope_parameters"][name]
        axes = interleaved_axes(base.heads.dim // 2, (rope or {}).get("mrope_section", (24, 20, 20)))
        config = replace(base, rotary=replace(layer_rotary(rope, base.heads.dim), axes=axes))
        configs[name] = config.through_window(text["sliding_window"] if name == WINDOWED else None)
    return Decoder(base, body, head, layers_by_type(text["layer_types"], configs, _layer))
