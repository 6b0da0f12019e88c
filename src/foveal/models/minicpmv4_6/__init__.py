"""MiniCPM-V 4.6."""

from foveal.models.family import Family
from foveal.models.minicpmv4_6.gguf import GGUF
from foveal.models.minicpmv4_6.model import load
from foveal.models.minicpmv4_6.processor import MiniCpmV46Processor
from foveal.models.qwen3_5.tool_calls import QwenXml
from foveal.parsers.thoughts import THINK

FAMILIES = {
    "MiniCPMV4_6ForConditionalGeneration": Family(
        MiniCpmV46Processor, load, has_cuda_kernels=False, thoughts=THINK, tool_calls=QwenXml, gguf=GGUF
    )
}
