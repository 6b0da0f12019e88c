"""Mistral and Ministral: Llama's layers, which may look through a window."""

from dataclasses import replace

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED
from foveal.layers.layer import layers_by_type
from foveal.layers.rotary import rope_settings
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json

_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_THIRD_DEFAULTS = {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def mistral(text: Json, body: Weights, head: Weights) -> Decoder:
    text = {**_DEFAULTS, **text}
    config = DecoderConfig.parse(text)
    types = text.get("layer_types") or [WINDOWED] * config.depth
    configs = {GLOBAL: config, WINDOWED: config.through_window(text["sliding_window"])}
    return Decoder(config, body, head, layers_by_type(types, configs))


def ministral3(text: Json, body: Weights, head: Weights) -> Decoder:
    """Beyond its original context, queries grow with their position. No op does that, so it ends there."""
    decoder = mistral({**_THIRD_DEFAULTS, **text}, body, head)
    rope = rope_settings(text)
    if rope["llama_4_scaling_beta"]:
        reach = min(decoder.config.max_positions, rope["original_max_position_embeddings"])
        decoder.config = replace(decoder.config, max_positions=reach)
    return decoder
