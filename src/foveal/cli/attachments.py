"""The files and URLs that a user names, as the pieces of a message."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from foveal.batch.pdf_options import choose
from foveal.errors import MediaError, naming
from foveal.media.formats import HEAD_BYTES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, format_of_file, sniff_modality
from foveal.media.page_text import PageBudget, PageText, page_text
from foveal.media.pages import PAGED_FORMATS, Page, pages_of
from foveal.media.pixels import WHITE
from foveal.media.sources import MediaAccess
from foveal.utils.notices import escaped

_DOCUMENT_URL = re.compile(r"https?://[^/?#]+/[^?#]*\.(pdf|tiff?)([?#]|$)", re.IGNORECASE)
_VIDEO_URLS = (*VIDEO_SUFFIXES, ".ts", ".mts", ".m2ts")  # in a folder, those are as often TypeScript
_MAX_TEXT_BYTES = 2**25  # eight million tokens or so
# UTF-32's mark begins with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


@dataclass(eq=False, frozen=True)
class Medium:
    kind: Literal["image", "video", "file"]
    source: Path | Page | str
    """A string is a URL."""

    def part(self) -> dict[str, object]:
        return {
            "type": self.kind,
            self.kind: {"file_url": self.source} if self.kind == "file" else self.source,
        }


Piece: TypeAlias = Medium | str


class Document:
    """The chosen pages of a local PDF or TIFF. Their text is read once, however long a conversation is."""

    def __init__(self, name: str, pages: list[Page]) -> None:
        self._name, self._pages = name, pages
        self._pictures = [Medium("image", page) for page in pages]
        self._texts: list[PageText] = []

    def pieces(self, content: str, access: MediaAccess, budget: PageBudget) -> list[Piece]:
        if content == "images":
            return [*self._pictures]
        for index, page in enumerate(self._pages):
            if index == len(self._texts):
                with naming(self._name):
                    self._texts.append(page_text(page.open(access, WHITE), page.number))
            budget.charge(self._texts[index])
        pairs = zip(self._texts, self._pictures, strict=True)
        return [piece for text, picture in pairs for piece in text.beside(picture, content)]


Attached: TypeAlias = Piece | Document


def medium(name: str) -> Medium:
    """A local file is known by its content, and a URL by its ending."""
    if name.lower().startswith(("http://", "https://")):
        return Medium("video" if urlsplit(name).path.lower().endswith(_VIDEO_URLS) else "image", name)
    path = Path(name).expanduser()
    if not path.is_file():
        raise MediaError(f"{name} is not a file.")
    with naming(name):
        return Medium(sniff_modality(path), path)


def attachment(name: str, pages: str | None, password: str | None) -> Attached:
    """For a document at a URL, the engine's own options choose the pages."""
    if _DOCUMENT_URL.match(name):
        return Medium("file", name)
    if os.path.isfile(path := Path(name).expanduser()):  # noqa: PTH113 - Path fails on long text
        with naming(name):
            if (kind := format_of_file(path)) in PAGED_FORMATS:
                return Document(name, choose(pages_of(path, password), pages))
            # A text may begin as a QuickTime file does, with "The free" or "The wide".
            if kind in (None, "MP4/MOV") and (text := _text_in(path)) is not None:
                return f"{escaped(path.name)}:\n{text}\n\n"
    return medium(name)


def _text_in(path: Path) -> str | None:
    """None for binary data, and for an error page that was saved under a picture's name."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        wide = next((name for name, marks in _WIDE_ENCODINGS.items() if head.startswith(marks)), None)
        if not head or path.name.lower().endswith(MEDIA_SUFFIXES) or (b"\0" in head and not wide):
            return None
        data = head + file.read(_MAX_TEXT_BYTES)
    if len(data) > _MAX_TEXT_BYTES:
        raise MediaError(f"a text may have at most {_MAX_TEXT_BYTES // 2**20} MiB; give a part of it")
    try:
        return re.sub("\r\n?", "\n", data.decode(wide or "utf-8-sig")).rstrip()
    except UnicodeDecodeError as error:
        raise MediaError(
            f"it is not {(wide or 'utf-8').upper()} text, at byte {error.start:,}; save it as UTF-8"
        ) from None
