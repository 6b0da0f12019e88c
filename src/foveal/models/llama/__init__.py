"""Llama text models, SmolLM2 among them."""

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family, Model
from foveal.models.llama.gguf import LlamaDecoder
from foveal.prompt.processor import Processor


def _load(checkpoint: Checkpoint, weights: Weights) -> Model:
    return Model(Decoder(DecoderConfig.parse(checkpoint.config), weights["model"], weights["lm_head"]))


FAMILIES = {"LlamaForCausalLM": Family(Processor, _load, gguf=GgufLayout(["llama"], LlamaDecoder()))}
