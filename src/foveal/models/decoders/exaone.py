"""EXAONE 4: each half of a layer has its norm after it. Beside windowed layers, global ones do not turn."""

from dataclasses import replace

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED
from foveal.layers.layer import layers_by_type
from foveal.layers.rotary import layer_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.models.decoders.gemma3 import NAMES


def exaone4(text: Json, body: Weights, head: Weights) -> Decoder:
    config = replace(
        DecoderConfig.parse(text), qk_norm=True, names=NAMES._replace(mixer_norm="", mlp_norm="")
    )
    configs = {GLOBAL: config}
    if window := text["sliding_window"]:
        still = replace(config, rotary=layer_rotary(None, config.heads.dim))
        configs = {GLOBAL: still, WINDOWED: config.through_window(window)}
    return Decoder(config, body, head, layers_by_type(text["layer_types"], configs))
