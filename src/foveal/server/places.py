"""Errors name the places that a caller sent, though the server adds messages and makes others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from foveal.errors import Place, RequestError


@contextmanager
def messages_known_as(places: Sequence[Place | None]) -> Iterator[None]:
    """`places` has one for each message, or None if the caller knows it by none."""
    try:
        yield
    except RequestError as error:
        match error.path:
            case (Place("messages", int(index)), *rest):
                error.path = (place, *rest) if (place := places[index]) else tuple(rest)
        raise
