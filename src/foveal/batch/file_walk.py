"""The files in a folder, those that a glob pattern matches, or one file."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

_HIDDEN, _LINKED = "it is hidden", "links to folders are not followed"
_Report = Callable[[Path, str], None]


class FileWalk:
    """Every file lies under `root`.

    `skip` is told of each path that is passed over, and `miss` of each folder that cannot be listed, and why.
    """

    def __init__(self, given: Path, skip: _Report, miss: _Report) -> None:
        self._given, self._skip, self._miss = given, skip, miss
        self._missed: set[Path] = set()
        self._is_folder = os.path.isdir(given)  # noqa: PTH112 - Path raises where it may not look
        self._is_pattern = not os.path.exists(given)  # noqa: PTH110
        self.root = given if self._is_folder else given.parent
        if self._is_pattern:
            self.root = [Path(), *takewhile(_is_named_outright, reversed(given.parents))][-1]

    def way_to(self, path: Path) -> list[Path]:
        """A file that was found, and the folders that were searched to find it."""
        depth = len(path.parts) - len(self.root.parts)
        return [path, *path.parents[: depth if self._is_folder or self._is_pattern else 0]]

    def __iter__(self) -> Iterator[Path]:
        for path in self._paths():
            if os.path.isdir(path):  # noqa: PTH112 - Path raises where it may not look
                self._skip(path, _LINKED if path.is_symlink() else "it is a folder")
            else:
                yield path

    def _paths(self) -> Iterator[Path]:
        if self._is_folder:
            yield from self._walk(self._given)
        elif not self._is_pattern:
            yield self._given
        else:
            pattern = Path(_in_any_case(self._given))
            yield from self._matches(self.root, pattern.parts[len(self.root.parts) :])

    def _matches(self, folder: Path, pattern: Sequence[str]) -> Iterator[Path]:
        """`glob` would follow links to folders, and pass over hidden files without a word."""
        part, *rest = pattern
        if glob.escape(part) == part:  # what is named outright may be hidden, or a link
            with self._looking_in(folder):
                (folder / part).lstat()
                yield from self._matches(folder / part, rest) if rest else [folder / part]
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
        # It streams, where `walk` would list a million names first.
        with self._looking_in(folder), os.scandir(folder) as entries:
            yield from entries

    @contextmanager
    def _looking_in(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass  # A pattern may name what is not there.
        except OSError as error:
            if folder not in self._missed:  # `**` looks twice
                self._missed.add(folder)
                self._miss(folder, f"the folder cannot be listed ({error.strerror})")


def _is_named_outright(folder: Path) -> bool:
    """One that is called "Scans [2024]" is no pattern."""
    return glob.escape(folder.name) == folder.name or os.path.isdir(folder)  # noqa: PTH112


def _in_any_case(pattern: Path) -> str:
    """Lets *.jpg find what a camera calls .JPG."""
    return re.sub(
        r"\.[A-Za-z0-9]+$",
        lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix[0]),
        str(pattern),
    )
