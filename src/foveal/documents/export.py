"""Turns pages of DocTags into one document, with docling-core. It needs the `documents` extra."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import PIL.Image
from docling_core.types.doc.base import ImageRefMode
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.labels import DocItemLabel

from foveal.documents.markup import DocTags
from foveal.documents.text_layer import unread
from foveal.media.errors import excerpt
from foveal.media.image import Image

_LAYERS = {ContentLayer.BODY, ContentLayer.FURNITURE}  # the model takes some text for a header or footer
_STRAY_WORDS = 3  # that may differ only in how they are divided


def export(
    texts: Mapping[int, str], open_page: Callable[[int], Image], name: str, to: str
) -> tuple[str, dict[Path, bytes], dict[int, str]]:
    """The document, its pictures by their paths from it, and what went wrong with any page."""
    parts, pictures, problems = [], {}, {}
    for number, text in texts.items():
        try:
            part = _loaded(text, _canvas(text, open_page(number)))
        except Exception as error:  # such as a box that is inside out; the library has no type for these
            problems[number] = f"only its plain text is kept, as its layout failed: {excerpt(error)}"
            part = _loaded(DocTags().finished("", DocTags().plain(text)), None)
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
    return write(image_mode=ImageRefMode.REFERENCED, included_content_layers=_LAYERS), pictures, problems


def _canvas(text: str, page: Image) -> PIL.Image.Image:
    """A page without pictures is not drawn again, since only its size is needed."""
    if "<picture>" in text or "<chart>" in text:
        return PIL.Image.fromarray(page.decode())
    return PIL.Image.new("1", (page.width, page.height))


def _loaded(text: str, canvas: PIL.Image.Image | None) -> DoclingDocument:
    tags = DocTagsDocument.from_doctags_and_image_pairs([text], [canvas] if canvas else None)
    part = DoclingDocument.load_from_doctags(tags)
    part.pages[1].image = None  # a book's worth would not fit in memory
    # docling-core passes over what it does not expect, such as a list item outside a list.
    lost = unread(part.export_to_markdown(included_content_layers=_LAYERS), DocTags().plain(text))
    if len(lost.split()) > _STRAY_WORDS:
        part.add_text(DocItemLabel.TEXT, lost)
    return part


def _renumber(document: DoclingDocument, numbers: list[int]) -> None:
    """From their places among the chosen pages to their numbers in the file."""
    for item in (*document.texts, *document.tables, *document.pictures, *document.key_value_items):
        for origin in item.prov:
            origin.page_no = numbers[origin.page_no - 1]
    for page in document.pages.values():
        page.page_no = numbers[page.page_no - 1]
    document.pages = {page.page_no: page for page in document.pages.values()}
