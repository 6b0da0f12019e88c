"""Names and permissions for the files that are made from a user's."""

import hashlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

_MAX_NAME_BYTES = 255
_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def beside(path: Path, suffix: str, prefix: str = "") -> Path:
    """A name made from `path`'s. One that would be too long has a hash in place of its end."""
    name, room = path.name, _MAX_NAME_BYTES - len(os.fsencode(prefix + suffix))
    if len(os.fsencode(name)) > room:
        mark = "~" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        while len(os.fsencode(name + mark)) > room:
            name = name[:-1]
        name += mark
    return path.with_name(prefix + name + suffix)


class Readers(NamedTuple):
    """Who besides its owner may read a file, or enter a folder."""

    group: int | None
    others: bool

    @classmethod
    def of(cls, path: Path | int) -> Self | None:
        """None if it cannot be found."""
        try:
            status = os.stat(path)  # noqa: PTH116 - it may be a descriptor
        except OSError:
            return None
        allowed = status.st_mode & (0o111 if stat.S_ISDIR(status.st_mode) else 0o444)
        return cls(status.st_gid if allowed & _GROUP else None, bool(allowed & _OTHERS))


def no_wider_than(sources: Iterable[Readers | None], made: os.stat_result) -> int:
    """The mode of `made`, without the rights of those who may not read one of its sources."""
    mode = stat.S_IMODE(made.st_mode)
    for source in sources:
        if source and not source.others:
            mode &= ~(_OTHERS if source.group == made.st_gid else _GROUP | _OTHERS)
    return mode
