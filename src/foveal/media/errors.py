"""Keeps error messages to one short line, whatever the input or a decoder says."""

from collections.abc import Iterator
from contextlib import contextmanager

from foveal.errors import FovealError, MediaError


class LibraryError(RuntimeError):
    """The text of an error that a library raised in a child process."""


def excerpt(text: object, length: int = 120) -> str:
    whole = str(text)
    shown = "".join(c if c.isprintable() else " " for c in whole[:length]).strip()
    return shown + "..." if len(whole) > length else shown


@contextmanager
def blaming_input(what_failed: str) -> Iterator[None]:
    """Turns a decoder's failure into a `MediaError`. On bad bytes, decoders raise nearly every type."""
    try:
        yield
    except FovealError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise MediaError(f"{what_failed}: {excerpt(cause)}") from error
