"""Qwen2, Qwen2.5 and Qwen3 text models."""

from collections.abc import Callable
from functools import partial

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family, Model
from foveal.models.qwen.config import qwen2_config, qwen3_config, windowed_layers
from foveal.models.qwen.gguf import QwenDecoder
from foveal.models.qwen.retrieval import Qwen3VlRetrieval
from foveal.prompt.processor import Processor

# Qwen3-VL is published under the longer names, and transformers can save the others so.
RENAMES = {"model.visual.": "visual.", "model.language_model.": "model."}


def _load(parse: Callable[[Json], DecoderConfig], checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.leave_out("visual")
    text = text_settings(checkpoint.config)
    config = parse(text)
    return Model(Decoder(config, weights["model"], weights["lm_head"], windowed_layers(config, text)))


FAMILIES = {
    "Qwen2ForCausalLM": Family(
        Processor, partial(_load, qwen2_config), RENAMES, gguf=GgufLayout(["qwen2", "qwen2vl"], QwenDecoder())
    ),
    "Qwen3ForCausalLM": Family(
        Processor,
        partial(_load, qwen3_config),
        RENAMES,
        gguf=GgufLayout(["qwen3", "qwen3vl"], QwenDecoder()),
        retrieval=Qwen3VlRetrieval,
    ),
}
