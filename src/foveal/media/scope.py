"""The request for which a thread reads media. Readers stop when it is cancelled."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from foveal.errors import MediaError

_Result = TypeVar("_Result")


class Scope:
    cancelled = False  # any thread may set it

    def run(self, work: Callable[[], _Result]) -> _Result:
        token = _CURRENT.set(self)
        try:
            return work()
        finally:
            _CURRENT.reset(token)

    def check(self) -> None:
        if self.cancelled:
            raise MediaError("the request was cancelled")


_CURRENT: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    """Outside any, one that is never cancelled."""
    return _CURRENT.get(None) or Scope()
