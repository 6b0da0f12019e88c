"""The files in a folder, those that a glob pattern matches, or one file."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

_HIDDEN, _LINKED = "it is hidden", "links to folders are not followed"


class FileWalk:
    """Every file lies under `root`. `skip` is told of each path that is passed over, and why."""

    def __init__(self, given: Path, skip: Callable[[Path, str], None]) -> None:
        self._skip = skip
        self._given = given
        if given.is_dir():
            self.root = given
        elif given.exists():
            self.root = given.parent
        else:
            self.root = Path(*takewhile(lambda part: glob.escape(part) == part, given.parent.parts))

    def __iter__(self) -> Iterator[Path]:
        for path in self._paths():
            if os.path.isdir(path):  # noqa: PTH112 - Path raises where it may not look
                self._skip(path, _LINKED if path.is_symlink() else "it is a folder")
            else:
                yield path

    def _paths(self) -> Iterator[Path]:
        if self._given.is_dir():
            yield from self._walk(self._given)
        elif self._given.exists():
            yield self._given
        else:
            pattern = Path(_in_any_case(self._given))
            yield from self._matches(self.root, pattern.parts[len(self.root.parts) :])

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


def _in_any_case(pattern: Path) -> str:
    """Lets *.jpg find what a camera calls .JPG."""
    return re.sub(
        r"\.[A-Za-z0-9]+$",
        lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix[0]),
        str(pattern),
    )
