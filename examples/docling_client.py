"""Converts a PDF with Docling's own client, against `foveal serve ibm-granite/granite-docling-258M`.

pip install "docling-slim[convert-core,format-pdf-pypdfium2]" packaging
python examples/docling_client.py report.pdf http://127.0.0.1:8000
"""

import argparse

from docling.backend.pypdfium2_backend import PyPdfiumDocumentBackend
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("pdf")
parser.add_argument("server")
arguments = parser.parse_args()

engine = ApiVlmEngineOptions(
    url=f"{arguments.server}/v1/chat/completions",
    params={"model": "ibm-granite/granite-docling-258M"},
    timeout=600,  # seconds; a CPU can take longer over a page than Docling's 60
)
vlm = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
options = VlmPipelineOptions(vlm_options=vlm, enable_remote_services=True)
pdf = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options, backend=PyPdfiumDocumentBackend)
converter = DocumentConverter([InputFormat.PDF], {InputFormat.PDF: pdf})
print(converter.convert(arguments.pdf).document.export_to_markdown())
