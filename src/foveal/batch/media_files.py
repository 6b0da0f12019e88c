"""A folder, a glob pattern or one file, as a row for each image, clip and page."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from foveal.batch.file_walk import FileWalk
from foveal.batch.fingerprints import file_fingerprint
from foveal.batch.pdf_options import choose
from foveal.batch.rows import Row, Source
from foveal.batch.state import VERSION
from foveal.errors import ConfigError, MediaError
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import MEDIA_FORMATS, MEDIA_SUFFIXES, format_of_file
from foveal.media.pages import DOCUMENT_FORMATS, Page, chosen_pages, pages_of

_SAMPLED_BLOCKS = 3


class MediaFiles(Source):
    def __init__(
        self, given: Path, pages: str | None = None, password: str | None = None, version: int = VERSION
    ) -> None:
        """A job of `version` 1 keeps the rows that it had: a TIFF is one, and a PDF has no leading bytes."""
        super().__init__()
        self._selection, self._password, self._version = pages, password, version
        self._given, self._files = given, FileWalk(given, self._skip)

    def survey(self) -> None:
        self._index.execute(
            "CREATE TABLE files (name BLOB PRIMARY KEY, fingerprint BLOB, pages INTEGER, problem BLOB)"
        )
        for path in self._files:
            self._add(path)
        self._sum_up("files are skipped or read in part")
        sha, self.count = hashlib.sha256(), 0
        for name, fingerprint, pages in self._sorted("name, fingerprint, pages"):
            sha.update(b"%s\0%d %s" % (name, pages, fingerprint))
            self.count += max(1, len(chosen_pages(self._selection, pages)))
        if not self.count:
            raise ConfigError(f"No image, video or PDF was found at {self._given}.")
        self.last_number, self.digest = self.count, sha.hexdigest()

    def rows(self, is_done: Callable[[int], bool]) -> Iterator[Row]:
        root, number = self._files.root.absolute(), 0
        for packed, pages, problem in self._sorted("name, pages, problem"):
            name = os.fsdecode(packed)
            for page in chosen_pages(self._selection, pages) or [0]:
                number += 1
                if is_done(number):
                    continue
                if page:
                    yield Row(number, f"{name}#page={page}", Page(root / name, page, self._password))
                else:
                    yield Row(number, name, MediaError(os.fsdecode(problem)) if problem else root / name)

    def _sorted(self, columns: str) -> sqlite3.Cursor:
        return self._index.execute(f"SELECT {columns} FROM files ORDER BY name")

    def _add(self, path: Path) -> None:
        # A file with such a name was meant to be read, so if it cannot be, it fails and is not skipped.
        is_media, fingerprint, pages, problem = path.name.lower().endswith(MEDIA_SUFFIXES), b"", 0, ""
        try:
            kind = format_of_file(path)
            if self._version == 1 and kind == "PDF" and not _starts_as_pdf(path):
                kind = None
            if is_media := is_media or kind in ("PDF", *MEDIA_FORMATS):
                with blaming_input("cannot read the file"):
                    fingerprint = file_fingerprint(path, _SAMPLED_BLOCKS)
                pages = self._count_pages(path, kind)
            else:
                problem = f"{kind} is not read" if kind else "it is no image, video or PDF"
        except MediaError as error:
            problem = str(error)
        if is_media:
            entry = os.fsencode(path.relative_to(self._files.root)), fingerprint, pages, os.fsencode(problem)
            self._index.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", entry)
        else:
            self._skip(path, problem)

    def _count_pages(self, path: Path, kind: str | None) -> int:
        """0 for a file that is one row as a whole."""
        if kind not in DOCUMENT_FORMATS or (kind == "TIFF" and self._version == 1):
            return 0
        pages = pages_of(path, self._password)
        if kind == "TIFF" and len(pages) == 1:
            return 0
        choose(pages, self._selection)
        return len(pages)

    def _skip(self, path: Path, reason: str) -> None:
        self._warn(f"Skipped {excerpt(path, 300)}: {reason}.")


def _starts_as_pdf(path: Path) -> bool:
    with blaming_input("cannot read the file"), path.open("rb") as file:
        return file.read(5) == b"%PDF-"
