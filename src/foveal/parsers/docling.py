"""Reads a page of DocTags with docling-core. It needs the `documents` extra."""

from collections.abc import Callable

import PIL.Image
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.labels import DocItemLabel

from foveal.media.errors import excerpt
from foveal.parsers import doctags
from foveal.utils.words import missing_passages

LAYERS = {ContentLayer.BODY, ContentLayer.FURNITURE}  # the model takes some text for a header or footer
_STRAY_WORDS = 3  # that may differ only in how they are divided


def read_page(text: str, canvas: Callable[[], PIL.Image.Image | None]) -> tuple[DoclingDocument, str | None]:
    """The page as a document, and what went wrong with it. Its pictures are cut from the canvas."""
    try:
        return _loaded(text, canvas()), None
    except Exception as error:  # such as a box that is inside out; the library has no type for these
        problem = f"only its plain text is kept, as its layout failed: {excerpt(error)}"
        return _loaded(doctags.finished("", doctags.plain(text)), None), problem


def _loaded(text: str, canvas: PIL.Image.Image | None) -> DoclingDocument:
    tags = DocTagsDocument.from_doctags_and_image_pairs([text], [canvas] if canvas else None)
    part = DoclingDocument.load_from_doctags(tags)
    part.pages[1].image = None  # a book's worth would not fit in memory
    # docling-core passes over what it does not expect, such as a list item outside a list.
    (lost,) = missing_passages(part.export_to_markdown(included_content_layers=LAYERS), [doctags.plain(text)])
    if len(lost.split()) > _STRAY_WORDS:
        part.add_text(DocItemLabel.TEXT, lost)
    return part
