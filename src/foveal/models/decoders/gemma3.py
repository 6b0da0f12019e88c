"""Gemma 3: windowed and global layers, with a norm on either side of each half."""

import math
from dataclasses import replace

from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED, Names, mostly_windowed
from foveal.layers.layer import layers_by_type
from foveal.layers.rotary import layer_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import AttentionKind

NAMES = Names(
    mixer_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}


def gemma3(text: Json, body: Weights, head: Weights) -> Decoder:
    text = {**_DEFAULTS, **text}
    both_ways = text.get("use_bidirectional_attention")
    if both_ways and both_ways != "vision":
        raise CheckpointError(f"use_bidirectional_attention={both_ways!r} is not supported.")
    if text.get("attn_logit_softcapping"):
        raise CheckpointError("attn_logit_softcapping is not supported.")
    base = replace(
        DecoderConfig.parse({**text, "rope_parameters": None, "rope_scaling": None}),
        activation=activation_named(text["hidden_activation"]),
        attention=AttentionKind(sees_spans=bool(both_ways)),
        qk_norm=True,
        query_gain=math.sqrt(text["head_dim"] / text["query_pre_attn_scalar"]),
        norm_offset=1.0,
        names=NAMES,
        embedding_scale=math.sqrt(text["hidden_size"]),
        logit_cap=text.get("final_logit_softcapping") or 0.0,
    )
    # Published configs have the older fields, of which `rope_scaling` is for the global layers alone.
    stated = text.get("rope_parameters") or {}
    near = {"rope_theta": text["rope_local_base_freq"], **stated.get(WINDOWED, {})}
    far = {"rope_theta": text["rope_theta"], **stated.get(GLOBAL, {}), **(text.get("rope_scaling") or {})}
    configs = {
        WINDOWED: replace(base, rotary=layer_rotary(near, base.heads.dim)).through_window(
            text["sliding_window"]
        ),
        GLOBAL: replace(base, rotary=layer_rotary(far, base.heads.dim)),
    }
    types = text.get("layer_types") or mostly_windowed(base.depth, text["sliding_window_pattern"])
    return Decoder(configs[WINDOWED], body, head, layers_by_type(types, configs))
