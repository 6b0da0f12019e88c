"""Decoders that are a few lines of wiring over the shared layers, and the text models that are just those."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.models.decoders.ernie import ernie
from foveal.models.decoders.gemma3 import gemma3
from foveal.models.decoders.gguf import LAYOUTS
from foveal.models.decoders.granite import granite
from foveal.models.decoders.lfm import lfm2
from foveal.models.decoders.mistral import ministral3, mistral
from foveal.models.family import Family, Model
from foveal.prompt.processor import Processor

LoadDecoder: TypeAlias = Callable[[Json, Weights, Weights], Decoder]
"""Called with the decoder's settings, the weights of its body, and those of its head."""


def _load(decoder: LoadDecoder, checkpoint: Checkpoint, weights: Weights) -> Model:
    return Model(decoder(checkpoint.config, weights["model"], weights["lm_head"]))


_TEXT_MODELS: dict[str, LoadDecoder] = {
    "Ernie4_5ForCausalLM": ernie,
    "Gemma3ForCausalLM": gemma3,
    "GraniteForCausalLM": granite,
    "Lfm2ForCausalLM": lfm2,
    "MinistralForCausalLM": mistral,
    "Ministral3ForCausalLM": ministral3,
    "MistralForCausalLM": mistral,
}
FAMILIES = {
    name: Family(Processor, partial(_load, decoder), has_cuda_kernels=False, gguf=LAYOUTS.get(name))
    for name, decoder in _TEXT_MODELS.items()
}
