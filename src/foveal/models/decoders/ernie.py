"""ERNIE 4.5: Llama's layers. The text model turns adjacent pairs, and PaddleOCR-VL's turns on three axes."""

from dataclasses import replace

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.rotary import rope_settings, sectioned_axes
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import AttentionKind

_DEFAULTS = {
    "vocab_size": 103424,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}


def _config(text: Json) -> DecoderConfig:
    bias = bool(text.get("use_bias"))
    return DecoderConfig.parse({**_DEFAULTS, **text, "attention_bias": bias, "mlp_bias": bias})


def ernie(text: Json, body: Weights, head: Weights) -> Decoder:
    return Decoder(replace(_config(text), attention=AttentionKind(adjacent_pairs=True)), body, head)


def ernie_with_axes(text: Json, body: Weights, head: Weights) -> Decoder:
    config = _config(text)
    axes = sectioned_axes(config.heads.dim // 2, rope_settings(text).get("mrope_section", (16, 24, 24)))
    return Decoder(replace(config, rotary=replace(config.rotary, axes=axes)), body, head)
