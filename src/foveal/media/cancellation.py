"""Lets a thread that reads media stop when its request has gone."""

from collections.abc import Callable
from contextvars import ContextVar

from foveal.errors import MediaError

is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)
excuse_wait: ContextVar[Callable[[float], None]] = ContextVar("excuse_wait", default=lambda seconds: None)
"""Is told the seconds that the thread has waited for others' work, which its deadline should not count."""


def check_cancelled() -> None:
    if is_cancelled.get()():
        raise MediaError("the request was cancelled")
