"""Errors name the places that a caller sent, though the server adds messages and makes others."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from foveal.errors import RequestError

_MESSAGE = re.compile(r"messages\[(\d+)\]: ")


@contextmanager
def messages_known_as(places: Sequence[str | None]) -> Iterator[None]:
    """`places` has a name for each message, or None if the caller knows it by none."""
    try:
        yield
    except RequestError as error:
        if found := _MESSAGE.match(text := str(error)):
            place, rest = places[int(found[1])], text[found.end() :]
            error.args = (f"{place}: {rest}" if place else rest,)
        raise
