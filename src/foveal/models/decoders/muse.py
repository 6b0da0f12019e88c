"""Muse Glimmer: Gemma 3's norms around gated attention, in which some layers do not turn."""

from dataclasses import replace
from functools import partial

from foveal.layers.activations import activation_named
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED
from foveal.layers.layer import layers_by_type
from foveal.layers.rotary import layer_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.models.decoders.gated_attention import gated_layer
from foveal.models.decoders.gemma3 import NAMES


def muse_glimmer(text: Json, body: Weights, head: Weights) -> Decoder:
    base = replace(
        DecoderConfig.parse(text),
        activation=activation_named(text["hidden_activation"]),
        names=NAMES._replace(query_norm="", key_norm=""),
        qk_norm=True,
        query_gain=text["qk_scale_factor"],
        normed_embeddings=True,
        logit_scale=text["output_multiplier"],
        logit_cap=text["final_logit_softcapping"] or 0.0,
    )
    turning = replace(base, norm_offset=1.0, output_eps=text["post_norm_eps"])  # unlike the final norm
    still = replace(turning, rotary=layer_rotary(None, base.heads.dim))
    layers, make = [], partial(gated_layer, name="gate_proj", per_head=False)
    for name, theta in zip(text["layer_types"], text["layer_rope_theta"], strict=True):
        config = turning if theta else still
        configs = {GLOBAL: config, WINDOWED: config.through_window(text["sliding_window"])}
        layers += layers_by_type([name], configs, make)
    return Decoder(base, body, head, layers)
