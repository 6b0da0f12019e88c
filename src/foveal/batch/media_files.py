"""A folder, a glob pattern or one file, as a row for each image, clip and PDF page."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import TiffImagePlugin

from foveal.batch.file_walk import FileWalk
from foveal.batch.fingerprints import file_fingerprint
from foveal.batch.rows import Row, Source
from foveal.errors import ConfigError, MediaError
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import MEDIA_FORMATS, MEDIA_SUFFIXES, format_of_file
from foveal.media.pdf import PdfPage, pages_of

_SAMPLED_BLOCKS = 3


class MediaFiles(Source):
    def __init__(self, given: Path) -> None:
        super().__init__()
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
            self.count += max(1, pages)
        if not self.count:
            raise ConfigError(f"No image, video or PDF was found at {self._given}.")
        self.last_number, self.digest = self.count, sha.hexdigest()

    def rows(self, is_done: Callable[[int], bool]) -> Iterator[Row]:
        root, number = self._files.root.absolute(), 0
        for packed, pages, problem in self._sorted("name, pages, problem"):
            name = os.fsdecode(packed)
            for page in range(1, pages + 1) or [None]:
                number += 1
                if is_done(number):
                    continue
                if page:
                    yield Row(number, f"{name}#page={page}", PdfPage(root / name, page))
                else:
                    yield Row(number, name, MediaError(os.fsdecode(problem)) if problem else root / name)

    def _sorted(self, columns: str) -> sqlite3.Cursor:
        return self._index.execute(f"SELECT {columns} FROM files ORDER BY name")

    def _add(self, path: Path) -> None:
        # A file with such a name was meant to be read, so if it cannot be, it fails and is not skipped.
        is_media, fingerprint, pages, problem = path.name.lower().endswith(MEDIA_SUFFIXES), b"", 0, ""
        try:
            kind = format_of_file(path)
            if is_media := is_media or kind in ("PDF", *MEDIA_FORMATS):
                with blaming_input("cannot read the file"):
                    fingerprint = file_fingerprint(path, _SAMPLED_BLOCKS)
                pages = len(pages_of(path)) if kind == "PDF" else 0
                if kind == "TIFF" and _has_more_pages(path):
                    self._warn(
                        f"Only the first page of {excerpt(path, 300)} is read; a PDF gives a row for each."
                    )
            else:
                problem = f"{kind} is not read" if kind else "it is no image, video or PDF"
        except MediaError as error:
            problem = str(error)
        if is_media:
            entry = os.fsencode(path.relative_to(self._files.root)), fingerprint, pages, os.fsencode(problem)
            self._index.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?)", entry)
        else:
            self._skip(path, problem)

    def _skip(self, path: Path, reason: str) -> None:
        self._warn(f"Skipped {excerpt(path, 300)}: {reason}.")


def _has_more_pages(tiff: Path) -> bool:
    try:
        with tiff.open("rb") as file:
            return bool(TiffImagePlugin.TiffImageFile(file).is_animated)
    except Exception:  # its row will say what is wrong, if the decoder agrees
        return False
