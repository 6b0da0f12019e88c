"""Turns pages of DocTags into one document, with docling-core. It needs the `documents` extra."""

import io
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import PIL.Image
from docling_core.types.doc.base import ImageRefMode
from docling_core.types.doc.document import DoclingDocument

from foveal.media.image import Image
from foveal.parsers.docling import LAYERS, read_page


def export(
    texts: Mapping[int, str], open_page: Callable[[int], Image], name: str, to: str
) -> tuple[str, dict[Path, bytes], dict[int, str]]:
    """The document, its pictures by their paths from it, and what went wrong with any page."""
    parts, pictures, problems = [], {}, {}
    for number, text in texts.items():
        part, problem = read_page(text, partial(_canvas, text, open_page, number))
        if problem:
            problems[number] = problem
        for place, picture in enumerate(part.pictures, 1):
            if picture.image and (pixels := picture.image.pil_image):
                path = Path(f"{name}_pictures", f"page-{number}-{place}.png")
                pixels.save(file := io.BytesIO(), "PNG")
                pictures[path], picture.image = (
                    file.getvalue(),
                    picture.image.model_validate({**picture.image.model_dump(), "uri": path}),
                )
        parts.append(part)
    document = DoclingDocument.concatenate(parts)
    document.name = name
    _renumber(document, list(texts))
    if to == "json":
        return json.dumps(document.export_to_dict(), ensure_ascii=False, indent=2), pictures, problems
    write = document.export_to_html if to == "html" else document.export_to_markdown
    return write(image_mode=ImageRefMode.REFERENCED, included_content_layers=LAYERS), pictures, problems


def _canvas(text: str, open_page: Callable[[int], Image], number: int) -> PIL.Image.Image:
    """A page without pictures is not drawn again, since only its size is needed."""
    page = open_page(number)
    if "<picture>" in text or "<chart>" in text:
        return PIL.Image.fromarray(page.decode())
    return PIL.Image.new("1", (page.width, page.height))


def _renumber(document: DoclingDocument, numbers: list[int]) -> None:
    """From their places among the chosen pages to their numbers in the file."""
    for item in (*document.texts, *document.tables, *document.pictures, *document.key_value_items):
        for origin in item.prov:
            origin.page_no = numbers[origin.page_no - 1]
    for page in document.pages.values():
        page.page_no = numbers[page.page_no - 1]
    document.pages = {page.page_no: page for page in document.pages.values()}
