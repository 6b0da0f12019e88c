"""The Qwen decoders: Llama's, with biases on queries, keys and values (2) or with QK norms (3)."""

from dataclasses import replace

from foveal.layers.decoder import DecoderConfig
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
