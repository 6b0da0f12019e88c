"""What a job is made of: a source of numbered rows, and the record that is written for each."""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from foveal.errors import MediaError
from foveal.media.pages import Page
from foveal.server.protocol.replies import new_id
from foveal.server.protocol.wire import Json, describe
from foveal.utils.files import Readers
from foveal.utils.notices import logger

_ID = re.compile(r"row-([1-9][0-9]{0,17})")
MAX_WARNINGS = 10
CHANGED = "the file changed or was removed while the job was running"


@dataclass(frozen=True)
class Row:
    number: int
    """The line of a file of requests, or the place among a folder's items. Both count from 1."""
    custom_id: str | None
    content: bytes | Path | Page | Exception
    """A request's line, an item to ask about, or what is already known to be wrong."""

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 0

    def answered(self, body: Json) -> Json:
        return self._record(200, body, None)

    def failed(self, error: Exception) -> Json:
        described = describe(error)
        return self._record(described["code"], {"error": described}, described)

    def _record(self, status: int, body: Json, error: Json | None) -> Json:
        response = {"status_code": status, "request_id": new_id("batch-"), "body": body}
        return {"id": f"row-{self.number}", "custom_id": self.custom_id, "response": response, "error": error}


def number_of(record: object) -> int | None:
    """None unless it is a row's record."""
    match record:
        case {"id": str(name), "custom_id": _, "response": _, "error": _} if found := _ID.fullmatch(name):
            return int(found[1])
    return None


def spoilt(record: Json) -> Json:
    """In place of the record of a row whose file changed while it ran."""
    error = MediaError(CHANGED)
    return Row(number_of(record) or 0, record["custom_id"], error).failed(error)


class RowSource(ABC):
    """Is surveyed once before the job runs. What must be remembered of each row goes to disk."""

    count: int
    last_number: int
    digest: str
    """Part of the stored state: the way it is computed can change only with the state's version."""

    def __init__(self) -> None:
        # With no name, SQLite spills to a temporary file that not even a kill leaves behind.
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("PRAGMA cache_size = -1024")  # KiB
        self._warnings = 0
        self.readers: set[Readers | None] = set()
        """Of the files that it has met so far. The output is for those who may read them all."""
        self.unlisted = 0
        """Folders that may hold files which have no row."""

    @abstractmethod
    def survey(self) -> None: ...

    @abstractmethod
    def rows(self, is_done: Callable[[int], bool]) -> Iterator[Row]: ...

    @abstractmethod
    def checked(self, record: Json) -> Json:
        """A row's record as it is to be written: with what it read, or as a failure if that has changed."""

    @abstractmethod
    def is_outdated(self, record: Json) -> bool:
        """Whether a row of an earlier run is about other contents than its files have now."""

    def close(self) -> None:
        self._index.close()

    def _warn(self, message: str) -> None:
        self._warnings += 1
        (logger.warning if self._warnings <= MAX_WARNINGS else logger.debug)("%s", message)

    def _sum_up(self, what: str) -> None:
        if self._warnings > MAX_WARNINGS:
            logger.warning("%s %s in all; FOVEAL_DEBUG=1 lists them.", f"{self._warnings:,}", what)
