"""A folder, a glob pattern or one file, as a row for each image, clip and PDF page."""

import glob
import hashlib
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from PIL import TiffImagePlugin

from foveal.batch.fingerprints import file_fingerprint
from foveal.batch.rows import Row, Source
from foveal.errors import ConfigError, MediaError
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import MEDIA_FORMATS, MEDIA_SUFFIXES, format_of_file
from foveal.media.pdf import PdfPage, pages_of

_SAMPLED_BLOCKS = 3
_HIDDEN, _LINKED = "it is hidden", "links to folders are not followed"


class MediaFiles(Source):
    def __init__(self, given: Path) -> None:
        super().__init__()
        self._given = given
        if given.is_dir():
            self._root = given
        elif given.exists():
            self._root = given.parent
        else:
            self._root = Path(*takewhile(lambda part: glob.escape(part) == part, given.parent.parts))

    def survey(self) -> None:
        self._index.execute(
            "CREATE TABLE files (name BLOB PRIMARY KEY, fingerprint BLOB, pages INTEGER, problem BLOB)"
        )
        for path in self._paths():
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
        root, number = self._root.absolute(), 0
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

    def _paths(self) -> Iterator[Path]:
        if self._given.is_dir():
            yield from self._walk(self._given)
        elif self._given.exists():
            yield self._given
        else:
            pattern = Path(_in_any_case(self._given))
            yield from self._matches(self._root, pattern.parts[len(self._root.parts) :])

    def _matches(self, folder: Path, pattern: Sequence[str]) -> Iterator[Path]:
        """`glob` would follow links to folders, and pass over hidden files without a word."""
        part, *rest = pattern
        if not os.path.isdir(folder):  # noqa: PTH112 - Path raises where it may not look
            return
        if glob.escape(part) == part:  # what is named outright may be hidden, or a link
            if rest:
                yield from self._matches(folder / part, rest)
            elif os.path.lexists(folder / part):
                yield folder / part
        elif part != "**":
            yield from self._matches_among_entries(folder, part, rest)
        elif rest:
            yield from self._matches(folder, rest)
            yield from self._matches_among_entries(folder, "*", pattern)
        else:
            yield from self._walk(folder)

    def _matches_among_entries(self, folder: Path, part: str, rest: Sequence[str]) -> Iterator[Path]:
        for entry in self._entries(folder):
            if not fnmatchcase(entry.name, part):
                continue
            is_folder = os.path.isdir(entry)  # noqa: PTH112
            if (not is_folder) if rest else (is_folder and "**" in self._given.parts):  # `**` sees to those
                continue
            if entry.name.startswith(".") and not part.startswith("."):
                self._skip(Path(entry), _HIDDEN)
            elif not rest:
                yield Path(entry)
            elif entry.is_symlink():
                self._skip(Path(entry), _LINKED)
            else:
                yield from self._matches(Path(entry), rest)

    def _walk(self, folder: Path) -> Iterator[Path]:
        for entry in self._entries(folder):
            if entry.name.startswith("."):
                self._skip(Path(entry), _HIDDEN)
            elif entry.is_dir(follow_symlinks=False):
                yield from self._walk(Path(entry))
            else:
                yield Path(entry)

    def _entries(self, folder: Path) -> Iterator[os.DirEntry[str]]:
        try:
            entries = os.scandir(folder)  # streams, where `walk` would list a million names first
        except OSError as error:
            self._skip(folder, error.strerror or "it cannot be listed")
            return
        with entries:
            yield from entries

    def _add(self, path: Path) -> None:
        if os.path.isdir(path):  # noqa: PTH112 - Path raises where it may not look
            self._skip(path, _LINKED if path.is_symlink() else "it is a folder")
            return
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
            entry = os.fsencode(path.relative_to(self._root)), fingerprint, pages, os.fsencode(problem)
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


def _in_any_case(pattern: Path) -> str:
    """Lets *.jpg find what a camera calls .JPG."""
    return re.sub(
        r"\.[A-Za-z0-9]+$",
        lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix[0]),
        str(pattern),
    )
