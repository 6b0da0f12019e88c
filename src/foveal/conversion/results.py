"""What a conversion tells: to its caller, in a report for programs, and in the log."""

import json
import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from foveal.conversion.inputs import Document
from foveal.documents.page import ReadPage
from foveal.errors import ConfigError
from foveal.media.errors import excerpt
from foveal.utils.files import no_wider_than
from foveal.utils.notices import logger

_REPORT_START = b'{"file": '


@dataclass(frozen=True)
class ConvertedDocument:
    source: Path
    output: Path | None  # None if there is an error
    error: str | None = None
    incomplete_pages: dict[int, str] = field(default_factory=dict)  # why, by each page's number
    looped_pages: tuple[int, ...] = ()  # on which a loop was cut, whether or not the model then finished


@dataclass
class PageResult:
    """A page without its text. Its source is unknown once the journal has been deleted."""

    number: int | None
    source: str | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    loops: int = 0

    @classmethod
    def of(cls, page: ReadPage, notes: list[str]) -> Self:
        return cls(page.number, page.source, page.problems, notes, round(page.seconds, 3), page.loops)


@dataclass(frozen=True)
class Outcome:
    document: Document
    output: Path | None = None
    pages: Sequence[PageResult] = ()


class Report:
    """A JSON line for each page, in a file that each run writes anew."""

    def __init__(self, path: Path, documents: Sequence[Document]) -> None:
        """The path "-" stands for standard output."""
        is_stdout = path == Path("-")
        if path.is_file() and not is_stdout:
            with path.open("rb") as file:
                if not _REPORT_START.startswith(file.read(len(_REPORT_START))):
                    raise ConfigError(f"{path} exists, and is no report. Remove it, or choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        # What UTF-8 cannot hold of a name becomes an escape of JSON.
        target = os.dup(1) if is_stdout else path
        self._file = open(target, "w", encoding="utf-8", errors="backslashreplace")  # noqa: PTH123, SIM115
        status = os.fstat(self._file.fileno())
        mode = no_wider_than({each for document in documents for each in document.readers}, status)
        if stat.S_ISREG(status.st_mode) and mode != stat.S_IMODE(status.st_mode):
            with suppress(PermissionError):  # Some disks have no permissions.
                os.fchmod(self._file.fileno(), mode)

    def add(self, outcome: Outcome) -> None:
        document, pages = outcome.document, outcome.pages
        if document.error:
            numbers: Sequence[int | None] = list(document.pages) or [None]
            pages = [PageResult(number, "failed", [document.error]) for number in numbers]
        for page in pages:
            line = {
                "file": str(document.source),
                "page": page.number,
                "output": outcome.output and str(outcome.output),
                "source": page.source,
                "problems": page.problems,
                "notes": page.notes,
                "seconds": page.seconds,
            }
            print(json.dumps(line, ensure_ascii=False), file=self._file)
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def sum_up(outcomes: Sequence[Outcome], folder: Path) -> list[ConvertedDocument]:
    results = [_result(outcome) for outcome in outcomes]
    for outcome, result in zip(outcomes, results, strict=True):
        _log(result, outcome.pages)
    written = sum(result.output is not None for result in results)
    incomplete = sum(len(result.incomplete_pages) for result in results)
    remark = f" Pages to check: {incomplete:,}." if incomplete else ""
    logger.info("%s has %s of %s documents.%s", folder, f"{written:,}", f"{len(results):,}", remark)
    return results


def _result(outcome: Outcome) -> ConvertedDocument:
    source, output = outcome.document.source, outcome.output
    if output is None:
        return ConvertedDocument(source, None, outcome.document.error)
    if not output.exists():
        return ConvertedDocument(source, None, gone(output))
    pages = {page.number: page for page in outcome.pages if page.number}
    problems = {number: "; ".join(page.problems) for number, page in pages.items() if page.problems}
    return ConvertedDocument(source, output, None, problems, tuple(n for n in pages if pages[n].loops))


def gone(output: Path) -> str:
    return f"{output} was moved or removed while the command ran; run it again"


def _log(result: ConvertedDocument, pages: Sequence[PageResult]) -> None:
    name = excerpt(result.source, 300)
    if result.error:
        logger.error("%s is not converted: %s.", name, excerpt(result.error, 800).rstrip("."))
    noted = defaultdict(list)
    for page in pages:
        for note in page.notes:
            noted[note].append(str(page.number))
    for note, numbers in noted.items():
        which = f"page{'s' * (len(numbers) > 1)} {excerpt(', '.join(numbers))}"
        logger.warning("%s, %s: %s.", name, which, excerpt(note, 800))
    for number in result.looped_pages:
        if number not in result.incomplete_pages:
            logger.info("%s, page %d: a loop was cut, and the model went on to the end.", name, number)
    for number, problem in result.incomplete_pages.items():
        logger.warning("%s, page %d: %s.", name, number, excerpt(problem, 800).rstrip("."))
