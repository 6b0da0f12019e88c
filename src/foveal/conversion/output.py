"""A document's files in the output folder, where no file is ever replaced."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path

from foveal.batch.state import State
from foveal.conversion import seal
from foveal.conversion.inputs import Document
from foveal.documents.blocks import PictureAddress
from foveal.documents.document import Format, write
from foveal.documents.margins import Headers
from foveal.documents.page import ReadPage
from foveal.documents.pictures import Pictures
from foveal.errors import ConfigError
from foveal.media.image import Image, open_image
from foveal.media.sources import MediaAccess
from foveal.parsers.elements import Element
from foveal.utils.files import beside, no_wider_than
from foveal.utils.words import words

_PICTURES = "_pictures"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class OutputOptions:
    folder: Path
    to: Format
    headers: Headers
    state: State
    access: MediaAccess


class Output:
    """Those of one document under one name, which has no suffix."""

    def __init__(self, document: Document, name: Path, options: OutputOptions) -> None:
        self._document, self._options = document, options
        self.path = beside(options.folder / name, f".{options.to}")
        # JSON and URLs hold only Unicode, so any other byte of a name is spelt out.
        self._title = _UNDECODED_BYTE.sub(lambda found: f"%{ord(found[0]) & 0xFF:X}", name.name)
        self._pictures = beside(self.path.with_name(self._title), _PICTURES)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def pages_to_check(self) -> list[int] | None:
        """None unless it exists, and is what this command would write."""
        return seal.pages_to_check(self._stored(), self._options.to, self._origin())

    def holds(self, pages: Sequence[ReadPage]) -> bool:
        """Whether it has their prose. A file of the first release has no seal to tell by."""
        stored = set(pairwise(words(self._stored().decode(errors="replace"))))
        for page in pages:
            prose = (each.text for each in page.elements if each.kind in ("text", "heading", "list_item"))
            pairs = [pair for text in prose for pair in pairwise(words(text))]
            if 2 * sum(pair in stored for pair in pairs) < len(pairs):
                return False
        return self._options.headers != "drop"

    def write(self, pages: Sequence[ReadPage]) -> None:
        """The document comes last, so that it is there only if its pictures are."""
        options, address = self._options, self._save_pictures(pages)
        if options.to == "json":
            pages = [self._with_size(page) for page in pages]
        text = write(pages, options.to, name=self._title, headers=options.headers, picture=address)
        self._document.check_unchanged()
        to_check = [page.number for page in pages if page.problems]
        if not self._create(self.path, seal.sealed(text, options.to, self._origin(), to_check)):
            raise self.in_the_way()

    def restore_pictures(self, pages: Sequence[ReadPage]) -> None:
        if not self._pictures.exists():
            self._save_pictures(pages)

    def in_the_way(self) -> ConfigError:
        return ConfigError(
            f"{self.path} exists, and is not what this command would write; "
            "remove it, or choose another folder"
        )

    def _stored(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""

    def _origin(self) -> str:
        state, document = self._options.state, self._document
        parts = [document.whole_digest, list(document.pages), state.model_fingerprint, state.settings]
        return json.dumps([*parts, self._options.headers], sort_keys=True)

    def _image(self, page: ReadPage) -> Image:
        return open_image(self._document.pages[page.number], self._options.access)

    def _with_size(self, page: ReadPage) -> ReadPage:
        if page.width or page.source == "failed":
            return page
        image = self._image(page)
        return replace(page, width=image.width, height=image.height)

    def _save_pictures(self, pages: Sequence[ReadPage]) -> PictureAddress:
        """A page at a time, since a book's worth would not fit in memory."""
        pictures = Pictures(self._pictures.name.removesuffix(_PICTURES))
        names: dict[str, str] = {}
        for page in pages:
            if self._options.to != "doctags" and any(each.kind == "picture" for each in page.elements):
                files = pictures.cut(page, self._image(page))
                self._document.check_unchanged()
                names |= self._place(page, {path.name: data for path, data in files.items()})

        def address(page: ReadPage, picture: Element) -> str | None:
            folder, _, name = (pictures.address(page, picture) or "").rpartition("/")
            return f"{folder}/{names[name]}" if name else None

        return address

    def _place(self, page: ReadPage, files: Mapping[str, bytes]) -> dict[str, str]:
        """Gives the name that each got. One whose own is held by another picture takes a later number."""
        names = {}
        later = (f"page-{page.number}-{place}.png" for place in count(len(files) + 1))
        for name, data in files.items():
            names[name] = name
            while not self._create(self._pictures / names[name], data):
                names[name] = next(later)
        return names

    def _create(self, file: Path, data: bytes) -> bool:
        """Whole or not at all. False if something else has its name."""
        if not os.path.lexists(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            # No other run uses this name, since the journal is locked. The next run removes what a kill left.
            mark = hashlib.sha256(self._origin().encode()).hexdigest()[:16]
            draft = beside(file, f".{mark}.foveal-draft", prefix=".")
            try:
                self._write_draft(draft, data)
                if not os.path.lexists(file):
                    draft.rename(file)
                    return True
            finally:
                draft.unlink(missing_ok=True)
        return file.is_file() and file.stat().st_size == len(data) and file.read_bytes() == data

    def _write_draft(self, draft: Path, data: bytes) -> None:
        # An empty file shows the mode and the group that a new one gets here. The draft is made anew with
        # the narrower mode, since whoever had opened that file could go on reading it.
        draft.unlink(missing_ok=True)
        draft.touch(exist_ok=False)
        mode = no_wider_than(self._document.readers, draft.stat())
        draft.unlink()
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
