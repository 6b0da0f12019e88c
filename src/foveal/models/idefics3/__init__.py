"""Idefics3, SmolVLM and SmolVLM2."""

from foveal.models.family import Family
from foveal.models.idefics3.gguf import GGUF
from foveal.models.idefics3.model import load
from foveal.models.idefics3.processor import Idefics3Processor, SmolVlmProcessor

FAMILIES = {
    "Idefics3ForConditionalGeneration": Family(Idefics3Processor, load, gguf=GGUF),
    "SmolVLMForConditionalGeneration": Family(SmolVlmProcessor, load),
}
