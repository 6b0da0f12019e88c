"""Gemma 4: E2B, E4B, 26B-A4B and 31B. Their audio tower is not loaded."""

from functools import partial

from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Family, Model
from foveal.models.gemma4.decoder import load_decoder
from foveal.models.gemma4.gguf import GGUF, TEXT_GGUF
from foveal.models.gemma4.processor import Gemma4Chat, Gemma4Processor
from foveal.models.gemma4.tool_calls import GemmaCalls
from foveal.models.gemma4.tower import Encoder
from foveal.parsers.thoughts import ThoughtSyntax

_AUDIO = ("model.audio_tower", "model.embed_audio")
_VISION = ("model.vision_tower", "model.embed_vision")


def _load(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.leave_out(*_AUDIO)
    decoder = load_decoder(checkpoint.config, weights["model.language_model"], weights["lm_head"])
    return Model(decoder, Encoder(checkpoint.config, weights["model"], decoder.config.width))


def _load_text(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights.leave_out(*_AUDIO, *_VISION)
    return Model(load_decoder(checkpoint.config, weights["model"], weights["lm_head"]))


_THOUGHTS = ThoughtSyntax(
    ("gemma4",), "<|channel>", "<channel|>", "<|turn>", label="thought\n", switch="<|think|>"
)
_family = partial(Family, has_cuda_kernels=False, thoughts=_THOUGHTS, tool_calls=GemmaCalls)

FAMILIES = {
    "Gemma4ForConditionalGeneration": _family(Gemma4Processor, _load, gguf=GGUF),
    "Gemma4ForCausalLM": _family(Gemma4Chat, _load_text, {"model.language_model.": "model."}, gguf=TEXT_GGUF),
}
