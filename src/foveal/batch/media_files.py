"""A folder, a glob pattern or one file, as a row for each image, clip and page."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from foveal.batch.file_list import File, FileList
from foveal.batch.file_walk import FileWalk
from foveal.batch.fingerprints import differs_from, file_fingerprint, row_fingerprint, stamp_of, was_written
from foveal.batch.pdf_options import choose
from foveal.batch.rows import CHANGED, Row, RowSource, number_of, spoilt
from foveal.batch.state import VERSION
from foveal.errors import ConfigError, MediaError
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import MEDIA_FORMATS, MEDIA_SUFFIXES, format_of_file
from foveal.media.pages import PAGED_FORMATS, Page, pages_of
from foveal.server.protocol.wire import Json
from foveal.utils.files import Readers
from foveal.utils.notices import logger

_SAMPLED_BLOCKS = 3


class MediaFiles(RowSource):
    def __init__(
        self, given: Path, pages: str | None = None, password: str | None = None, version: int = VERSION
    ) -> None:
        """A job of `version` 1 keeps the rows that it had: a TIFF is one, and a PDF has no leading bytes."""
        super().__init__()
        self._selection, self._password, self._version = pages, password, version
        self._given, self._files = given, FileWalk(given, self._skip, self._miss)
        self._root, self.list = self._files.root.absolute(), FileList(self._index, pages)
        self._running: dict[int | None, tuple[File, str | None]] = {}  # with its fingerprint, by row
        self._differs_from = lru_cache(64)(differs_from)  # once for all of a document's pages

    def survey(self) -> None:
        for path in self._files:
            self._add(path)
        self._sum_up("files are skipped")
        if not self.list.number():
            raise ConfigError(f"No image, video or PDF was found at {self._given}.")
        self.count, self.last_number, self.digest = self.list.count, self.list.last_number, self.list.digest()

    def follow(self, earlier: Iterable[bytes]) -> Counter[str]:
        """Takes the rows' numbers from the last run's list. Counts the files by what has become of them."""
        fates = self.list.number(earlier)
        self.count, self.last_number = self.list.count, self.list.last_number
        if fates["missing"]:
            logger.warning(
                "Files that are gone or unreadable: %s. Their finished rows are kept.",
                f"{fates['missing']:,}",
            )
        return fates

    def is_outdated(self, record: Json) -> bool:
        if not (suspect := self.list.suspect_at(number_of(record) or 0)):
            return False
        if suspect.has_changed or (record["error"] and suspect.was_written):
            return True
        path = self._root / os.fsdecode(suspect.name)
        return self._differs_from(record.get("input_fingerprint"), path, is_written_since=suspect.was_written)

    def rows(self, is_done: Callable[[int], bool]) -> Iterator[Row]:
        for file in self.list:
            name = os.fsdecode(file.name)
            for number, page in enumerate(self.list.pages_of(file), file.first):
                if is_done(number):
                    continue
                content: Page | Path | MediaError
                if file.problem:
                    content = MediaError(os.fsdecode(file.problem))
                elif self._has_changed(file):
                    content = MediaError(CHANGED)
                else:
                    content = Page(self._root / name, page, self._password) if page else self._root / name
                    self._running[number] = file, row_fingerprint(self._root / name)
                yield Row(number, f"{name}#page={page}" if page else name, content)

    def checked(self, record: Json) -> Json:
        if (number := number_of(record)) is None or number not in self._running:
            return record
        file, fingerprint = self._running.pop(number)
        if self._has_changed(file) or row_fingerprint(self._root / os.fsdecode(file.name)) != fingerprint:
            return spoilt(record)  # The model may have seen either form of it.
        return {**record, "input_fingerprint": fingerprint}

    def _has_changed(self, file: File) -> bool:
        return was_written(file.stamp, stamp_of(self._root / os.fsdecode(file.name)))

    def _add(self, path: Path) -> None:
        # A file with such a name was meant to be read, so if it cannot be, it fails and is not skipped.
        is_media, fingerprint, pages, problem = path.name.lower().endswith(MEDIA_SUFFIXES), b"", 0, ""
        stamp = stamp_of(path)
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
            name = os.fsencode(path.relative_to(self._files.root))
            self.list.add(File(name, fingerprint, pages, os.fsencode(problem), stamp))
            self.readers.update(map(Readers.of, self._files.way_to(path)))
        else:
            self._skip(path, problem)

    def _count_pages(self, path: Path, kind: str | None) -> int:
        """0 for a file that is one row as a whole."""
        if kind not in PAGED_FORMATS or (kind == "TIFF" and self._version == 1):
            return 0
        pages = pages_of(path, self._password)
        if kind == "TIFF" and len(pages) == 1:
            return 0
        choose(pages, self._selection)
        return len(pages)

    def _skip(self, path: Path, reason: str) -> None:
        self._warn(f"Skipped {excerpt(path, 300)}: {reason}.")

    def _miss(self, folder: Path, reason: str) -> None:
        self.unlisted += 1
        logger.error("The files in %s are left out: %s.", excerpt(folder, 300), reason)


def _starts_as_pdf(path: Path) -> bool:
    with blaming_input("cannot read the file"), path.open("rb") as file:
        return file.read(5) == b"%PDF-"
