"""Finds the documents among files and folders, and the names that their outputs may have."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from foveal.batch.file_walk import FileWalk
from foveal.batch.fingerprints import MANY_BLOCKS, file_fingerprint, stamp_of, was_written
from foveal.batch.pdf_options import choose
from foveal.errors import ConfigError, MediaError
from foveal.media.errors import excerpt
from foveal.media.formats import MEDIA_FORMATS, MEDIA_SUFFIXES, VIDEO_SUFFIXES, format_of_file, sniff_modality
from foveal.media.pages import PAGED_FORMATS, Page, pages_of
from foveal.utils.files import Readers
from foveal.utils.notices import logger

_OWN = re.compile(r"(^|/)\.foveal$|_pictures/page-\d+-\d+\.png$")  # what an earlier run left in the output


@dataclass
class Document:
    source: Path
    name: Path
    """Its place within the output folder."""
    has_namesake: bool = False
    """Whether another document's name differs only in its extension."""
    readers: frozenset[Readers | None] = frozenset()
    count: int = 1
    pages: dict[int, Page | Path] = field(default_factory=dict)
    """Those that were chosen, by number."""
    error: str | None = None

    def __post_init__(self) -> None:
        self._path = self.source.absolute()
        self._stamp = stamp_of(self._path)

    @property
    def stem(self) -> Path:
        return self.name.with_suffix("") if self.name.stem.strip(".") else self.name

    @property
    def names(self) -> tuple[Path, Path]:
        """Without the format's suffix: that of a new output, and the other that an earlier one may have."""
        return (self.name, self.stem) if self.has_namesake else (self.stem, self.name)

    @cached_property
    def whole_digest(self) -> str:
        return file_fingerprint(self._path).hex()

    def digest(self, journal_for: Callable[[str], Path]) -> str:
        """Stands for all of its bytes. `journal_for` gives the path of its journal under a digest.

        The first release hashed only samples of a large file. Its journal holds for a file that has not
        been saved since, and the whole digest is then recorded beside it.
        """
        whole = self.whole_digest
        sampled = file_fingerprint(self._path, MANY_BLOCKS).hex()
        self.check_unchanged()
        if sampled == whole or not (journal := journal_for(sampled)).exists():
            return whole
        record = journal.with_suffix(".whole")
        if not (record.exists() and record.read_text()):
            if self._path.stat().st_mtime > journal.stat().st_mtime:
                return whole
            record.unlink(missing_ok=True)
            with record.open("x") as file:
                file.write(whole)
        return sampled if record.read_text() == whole else whole

    def check_unchanged(self) -> None:
        """Since it was found. Otherwise its pages, or their pictures, might come from two versions."""
        if (stamp := stamp_of(self._path)) == self._stamp:
            return
        if was_written(self._stamp, stamp) or self.whole_digest != file_fingerprint(self._path).hex():
            raise MediaError("it changed or was removed while it was being converted; run the command again")
        self._stamp = stamp


def find_documents(
    inputs: Sequence[Path], output: Path, selection: str | None, password: str | None
) -> list[Document]:
    by_file: dict[str, Document] = {}
    unlisted: list[Document] = []
    for given in inputs:
        for document in _documents_at(given, output, unlisted):
            by_file.setdefault(os.path.realpath(document.source), document)
    if not (documents := list(by_file.values())) and not unlisted:
        raise ConfigError(f"No PDF or image was found at {', '.join(map(str, inputs))}.")
    stems = Counter(folded(document.stem) for document in documents)
    for document in documents:
        document.has_namesake = stems[folded(document.stem)] > 1
        try:
            _choose_pages(document, selection, password)
        except MediaError as error:
            document.error = str(error)
    return documents + unlisted


def _documents_at(given: Path, output: Path, unlisted: list[Document]) -> Iterator[Document]:
    """A folder that cannot be listed is added to `unlisted`, as a document that has failed."""

    def is_own(path: Path) -> bool:
        return bool(_OWN.search(path.as_posix())) and path.resolve().is_relative_to(output.resolve())

    def skip(path: Path, reason: str) -> None:
        if not is_own(path):
            logger.warning("Skipped %s: %s.", excerpt(path, 300), reason)

    def miss(folder: Path, reason: str) -> None:
        unlisted.append(Document(folder, Path(folder.name), error=reason))

    files = FileWalk(given, skip, miss)
    if not (paths := sorted(files)) and files.root != given:
        paths = [given]  # which fails by its name
    for path in paths:
        if path == given or (_is_meant(path) and not is_own(path)):
            name = Path(path.name) if path == given else path.relative_to(files.root)
            yield Document(path, name, readers=frozenset(map(Readers.of, files.way_to(path))))
        else:
            skip(path, "it is no PDF or image")


def _is_meant(path: Path) -> bool:
    """A file with such a name was meant to be read, so if it cannot be, it fails and is not skipped."""
    if (name := path.name.lower()).endswith(MEDIA_SUFFIXES):
        return not name.endswith(VIDEO_SUFFIXES)
    try:
        kind = format_of_file(path)
        return kind == "PDF" or (kind in MEDIA_FORMATS and sniff_modality(path) == "image")
    except MediaError:
        return False


def _choose_pages(document: Document, selection: str | None, password: str | None) -> None:
    if format_of_file(path := document.source.absolute()) not in PAGED_FORMATS:
        if sniff_modality(path) != "image":
            raise MediaError("it is no PDF or image")
        document.pages = {1: path}
        return
    pages = pages_of(path, password)
    document.count, document.pages = len(pages), {page.number: page for page in choose(pages, selection)}


def folded(name: Path) -> str:
    """Some file systems ignore case."""
    return str(name).casefold()
