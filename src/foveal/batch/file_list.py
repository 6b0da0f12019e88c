"""The rows that each of a job's files has. They keep their numbers when other files change, come or go."""

import hashlib
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from foveal.batch.fingerprints import was_written
from foveal.media.pages import chosen_pages

_GONE = b"the file is no longer there"


class File(NamedTuple):
    name: bytes
    fingerprint: bytes  # empty if it cannot be read
    pages: int  # 0 for a file that is one row as a whole
    problem: bytes
    stamp: str | None
    first: int = 0  # the number of its first row


class SuspectFile(NamedTuple):
    """About the rows that an earlier run gave a file."""

    name: bytes
    has_changed: bool  # if not, only its stamp has, as when it is copied
    was_written: bool  # if not, it may have been edited by a program that sets the time back


class FileList:
    """On disk, as there may be millions."""

    def __init__(self, index: sqlite3.Connection, selection: str | None) -> None:
        self._index, self._selection = index, selection
        self.count = self.last_number = 0
        self.has_suspects = False
        index.execute("CREATE TABLE found (name PRIMARY KEY, fingerprint, pages, problem, stamp)")
        index.execute(
            "CREATE TABLE files (name UNIQUE, fingerprint, pages, problem, stamp, first PRIMARY KEY)"
        )
        index.execute("CREATE TABLE suspects (first PRIMARY KEY, last, name, has_changed, was_written)")

    def __iter__(self) -> Iterator[File]:
        return map(File._make, self._index.execute("SELECT * FROM files ORDER BY first"))

    def add(self, file: File) -> None:
        self._index.execute("INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?, ?)", file[:-1])

    def digest(self) -> str:
        sha = hashlib.sha256()
        for entry in self._index.execute("SELECT name, pages, fingerprint FROM found ORDER BY name"):
            sha.update(b"%s\0%d %s" % entry)
        return sha.hexdigest()

    def pages_of(self, file: File) -> list[int]:
        """One for each of its rows."""
        return chosen_pages(self._selection, file.pages) or [0]

    def number(self, earlier: Iterable[bytes] = ()) -> Counter[str]:
        """`earlier` is the `lines` of the last run. Counts the files by what has become of them since."""
        self._index.execute("DELETE FROM files")
        self.count = self.last_number = 0
        fates = Counter(self._follow(_parsed(line)) for line in earlier)
        for entry in self._index.execute("SELECT * FROM found ORDER BY name"):
            if not self._index.execute("SELECT 1 FROM files WHERE name = ?", entry[:1]).fetchone():
                self._place(File(*entry)._replace(first=self.last_number + 1))
                fates["appended"] += 1
        return fates

    def lines(self) -> Iterator[bytes]:
        for file in self:
            entry = os.fsdecode(file.name), file.first, file.pages, file.fingerprint.hex(), file.stamp
            yield json.dumps(entry).encode() + b"\n"

    def suspect_at(self, number: int) -> SuspectFile | None:
        query = "SELECT * FROM suspects WHERE first <= ? ORDER BY first DESC LIMIT 1"
        entry = self._index.execute(query, [number]).fetchone()
        return SuspectFile(*entry[2:]) if entry and number <= entry[1] else None

    def _follow(self, old: File) -> str:
        rows = len(self.pages_of(old))
        self.last_number = max(self.last_number, last := old.first + rows - 1)
        entry = self._index.execute("SELECT * FROM found WHERE name = ?", [old.name]).fetchone()
        now = (
            File(*entry)._replace(first=old.first) if entry else old._replace(problem=_GONE, fingerprint=b"")
        )
        is_same = now.fingerprint == old.fingerprint
        if now.problem and (is_same or not now.fingerprint):  # its finished rows stay, and the others fail
            self._place(old._replace(problem=now.problem))
            return "unchanged" if entry and is_same else "missing"
        has_changed = not is_same or now.pages != old.pages
        if has_changed or now.stamp != old.stamp:
            self.has_suspects = True
            suspect = SuspectFile(old.name, has_changed, was_written(old.stamp, now.stamp))
            self._index.execute("INSERT INTO suspects VALUES (?, ?, ?, ?, ?)", (old.first, last, *suspect))
        if len(self.pages_of(now)) == rows:  # or else it gets new numbers, after all others
            self._place(now)
        return "unchanged" if is_same else "changed"

    def _place(self, file: File) -> None:
        self._index.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", file)
        self.count += (rows := len(self.pages_of(file)))
        self.last_number = max(self.last_number, file.first + rows - 1)


def _parsed(line: bytes) -> File:
    """Raises ValueError for a damaged one."""
    match json.loads(line):
        case [str(name), int(first), int(pages), str(fingerprint), str() | None as stamp]:
            return File(os.fsencode(name), bytes.fromhex(fingerprint), pages, b"", stamp, first)
    raise ValueError("not a file's entry")
