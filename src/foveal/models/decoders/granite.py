"""Granite and HyperCLOVA X: Llama's layers, with four multipliers."""

import math
from dataclasses import replace

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import Names
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json

MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")


def _config(text: Json, attention_scale: float | None) -> DecoderConfig:
    """The kernels divide a score by the root of the head's size, so the rotation makes up the difference."""
    config = DecoderConfig.parse(text)
    gain = 1 if attention_scale is None else math.sqrt(attention_scale * math.sqrt(config.heads.dim))
    return replace(
        config,
        rotary=replace(config.rotary, gain=config.rotary.gain * gain),
        input_scale=text.get("embedding_multiplier", 1.0),
        branch_scale=text.get("residual_multiplier", 1.0),
    )


def granite(text: Json, body: Weights, head: Weights) -> Decoder:
    config = _config(text, text.get("attention_multiplier", 1.0))
    return Decoder(replace(config, logit_scale=1 / text.get("logits_scaling", 1.0)), body, head)


def hyperclovax(text: Json, body: Weights, head: Weights) -> Decoder:
    config = _config(text, text.get("attention_multiplier"))
    if text.get("use_post_norm", True):
        config = replace(config, names=Names(mixer_output_norm="post_norm1", mlp_output_norm="post_norm2"))
    return Decoder(replace(config, logit_scale=text.get("logits_scaling", 1.0)), body, head)
