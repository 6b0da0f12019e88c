"""A decoder's sizes and settings, from config.json."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from foveal.layers.activations import activation_named
from foveal.layers.rotary import stretched_context, text_rotary
from foveal.loader.checkpoint import Json, reading
from foveal.ops.backend import (
    CAUSAL,
    Activation,
    AttentionKind,
    Heads,
    RotaryTable,
)

WINDOWED, GLOBAL = "sliding_attention", "full_attention"  # as `layer_types` names them


class Names(NamedTuple):
    """Of a decoder's modules in its checkpoint. A norm whose name is empty does not exist."""

    mixer_norm: str = "input_layernorm"
    mixer_output_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str = ""
    final_norm: str = "norm"
    query_norm: str = "q_norm"
    key_norm: str = "k_norm"
    attention_output: str = "o_proj"
    mlp: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


_LLAMA_NAMES = Names()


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
    centered_norms: bool = False  # they are LayerNorms without a bias
    output_eps: float | None = None  # of the norms after each half of a layer, if that is not `eps`
    names: Names = _LLAMA_NAMES
    normed_embeddings: bool = False  # the tokens' rows pass a norm that has no weight
    embedding_scale: float = 1.0  # of the tokens' rows
    input_scale: float = 1.0  # of all rows, the units' too
    branch_scale: float = 1.0  # of each half of a layer, before the residual is added
    logit_scale: float = 1.0  # before the cap
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap)

    @classmethod
    @reading("config.json")
    def parse(cls, config: Json) -> Self:
        """From Llama's field names, with Llama's defaults for those left out."""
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
            max_positions=max(config.get("max_position_embeddings", 2048), stretched_context(config)),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=config.get("attention_bias", False),
            output_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )

    def through_window(self, window: int | None) -> Self:
        return replace(self, attention=replace(self.attention, window=window)) if window else self


def mostly_windowed(depth: int, period: int) -> list[str]:
    """The types of layers, of which the last of each `period` is global."""
    return [WINDOWED if (index + 1) % period else GLOBAL for index in range(depth)]


def text_settings(config: Json) -> Json:
    """The decoder's part of a vision-language model's config. Older ones are flat."""
    text = config.get("text_config") or config
    return {**text, "tie_word_embeddings": any(level.get("tie_word_embeddings") for level in (config, text))}
