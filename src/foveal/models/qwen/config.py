"""The Qwen decoders: Llama's, with biases on queries, keys and values (2) or with QK norms (3)."""

from dataclasses import replace

from foveal.layers.decoder import DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED
from foveal.layers.layer import MakeLayer, layers_by_type
from foveal.loader.checkpoint import Json

# Where the fields that a config leaves out differ from Llama's.
_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}


def qwen2_config(config: Json) -> DecoderConfig:
    parsed = DecoderConfig.parse({**_DEFAULTS, **config})
    return replace(parsed, qkv_bias=True, output_bias=False, mlp_bias=False)


def qwen3_config(config: Json) -> DecoderConfig:
    parsed = DecoderConfig.parse({**_DEFAULTS, "head_dim": 128, **config})
    return replace(parsed, qk_norm=True, mlp_bias=False)


def windowed_layers(config: DecoderConfig, text: Json) -> list[MakeLayer]:
    """With `use_sliding_window`, the layers from `max_window_layers` on look through a window."""
    window = text.get("sliding_window", 4096) if text.get("use_sliding_window") else None
    first = text.get("max_window_layers", 28)
    types = text.get("layer_types") or [GLOBAL if i < first else WINDOWED for i in range(config.depth)]
    return layers_by_type(types, {GLOBAL: config, WINDOWED: config.through_window(window)})
