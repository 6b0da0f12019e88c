"""A decoder's sizes and settings, from config.json."""

from dataclasses import dataclass
from typing import Self

from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.rotary import text_rotary
from foveal.loader.checkpoint import Json, reading
from foveal.ops.backend import (
    CAUSAL,
    Activation,
    AttentionKind,
    Heads,
    RotaryTable,
)


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    inner_width: int
    depth: int
    heads: Heads
    eps: float
    activation: Activation
    rotary: RotaryTable
    max_positions: int
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False
    attention: AttentionKind = CAUSAL
    query_gain: float = 1.0  # after the queries' norm
    norm_offset: float = 0.0  # added to the weights of the norms
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)

    @classmethod
    @reading("config.json")
    def parse(cls, config: Json) -> Self:
        """From Llama's field names, with Llama's defaults for those left out."""
        if config.get("use_sliding_window"):
            raise CheckpointError("use_sliding_window is not supported.")
        width, query_heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
        heads = Heads(
            query_heads,
            config.get("num_key_value_heads") or query_heads,
            config.get("head_dim") or width // query_heads,
        )
        return cls(
            vocab_size=config.get("vocab_size", 32000),
            width=width,
            inner_width=config.get("intermediate_size", 11008),
            depth=config.get("num_hidden_layers", 32),
            heads=heads,
            eps=config.get("rms_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "silu")),
            rotary=text_rotary(config, heads.dim),
            max_positions=config.get("max_position_embeddings", 2048),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=config.get("attention_bias", False),
            output_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


def text_settings(config: Json) -> Json:
    """The decoder's part of a vision-language model's config. Older ones are flat."""
    text = config.get("text_config") or config
    return {**text, "tie_word_embeddings": any(level.get("tie_word_embeddings") for level in (config, text))}
