"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from functools import partial

from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family
from foveal.models.qwen import RENAMES
from foveal.models.qwen.gguf import QwenDecoder
from foveal.models.qwen.retrieval import Qwen3VlRetrieval
from foveal.models.qwen_vl.gguf import QWEN2_TOWER, QWEN3_TOWER, QWEN25_TOWER
from foveal.models.qwen_vl.model import load
from foveal.models.qwen_vl.processor import Qwen2VlProcessor, Qwen3VlProcessor, Qwen25VlProcessor

FAMILIES = {
    architecture: Family(
        processor,
        partial(load, processor.generation),
        RENAMES,
        gguf=GgufLayout([name], QwenDecoder(), tower),
        retrieval=Qwen3VlRetrieval,
    )
    for architecture, processor, name, tower in (
        ("Qwen2VLForConditionalGeneration", Qwen2VlProcessor, "qwen2vl", QWEN2_TOWER),
        ("Qwen2_5_VLForConditionalGeneration", Qwen25VlProcessor, "qwen2vl", QWEN25_TOWER),
        ("Qwen3VLForConditionalGeneration", Qwen3VlProcessor, "qwen3vl", QWEN3_TOWER),
    )
}
