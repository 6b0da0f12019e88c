"""GLM-OCR."""

from foveal.models.family import Family
from foveal.models.glm_ocr.gguf import GGUF
from foveal.models.glm_ocr.model import load
from foveal.models.glm_ocr.processor import GlmOcrProcessor
from foveal.parsers.markup import Markdown

FAMILIES = {
    "GlmOcrForConditionalGeneration": Family(
        GlmOcrProcessor,
        load,
        has_cuda_kernels=False,
        gguf=GGUF,
        document_format=Markdown("Text Recognition:"),
    )
}
