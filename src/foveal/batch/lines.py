"""The lines of a text file, however it was saved."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from foveal.server.settings import ServerSettings

_UNDECODABLE = "\udfff"  # no valid text decodes to it
# Joined files have a byte-order mark in the middle, and Windows' `copy` ends them with a Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a"
codecs.register_error("foveal.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int
    text: str
    problem: str | None = None


def read_lines(file: BinaryIO, max_length: int = ServerSettings.max_body_bytes) -> Iterator[Line]:
    """Leaves out blank lines. One that cannot be read has a `problem`, and does not disturb the next."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    with io.TextIOWrapper(file, encoding, "foveal.mark") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(max_length + 1), ""), 1):
            if len(line) > max_length and not line.endswith("\n"):
                while (rest := stream.readline(2**20)) and not rest.endswith("\n"):
                    pass
                yield Line(number, "", f"is longer than {max_length:,} characters")
            elif _UNDECODABLE in line:
                name = encoding.removesuffix("-sig").upper()
                yield Line(number, line.strip(), f"is not valid {name}; save the file as UTF-8")
            elif text := line.strip(_PADDING):
                yield Line(number, text)
