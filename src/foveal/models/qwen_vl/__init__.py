"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from functools import partial

from foveal.models.family import Family
from foveal.models.qwen_vl.model import load
from foveal.models.qwen_vl.processor import Qwen2VlProcessor, Qwen3VlProcessor, Qwen25VlProcessor

# Qwen3-VL is published under the longer names, and transformers can save the others so.
RENAMES = {"model.visual.": "visual.", "model.language_model.": "model."}

FAMILIES = {
    architecture: Family(processor, partial(load, processor.generation), RENAMES)
    for architecture, processor in (
        ("Qwen2VLForConditionalGeneration", Qwen2VlProcessor),
        ("Qwen2_5_VLForConditionalGeneration", Qwen25VlProcessor),
        ("Qwen3VLForConditionalGeneration", Qwen3VlProcessor),
    )
}
