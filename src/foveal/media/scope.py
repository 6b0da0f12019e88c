"""The request for which a thread reads media. Readers report to it, and stop when it is cancelled."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from foveal.errors import MediaError

_Result = TypeVar("_Result")


class WouldDownload(Exception):
    """The work reached a URL on a thread that must not wait for the network."""


class Scope:
    def __init__(self, charge: Callable[[int], None] = lambda _: None, *, may_download: bool = True) -> None:
        """`charge` hears of downloaded bytes before they are kept, and raises to refuse them."""
        self.charge = charge
        self.download_seconds = 0.0
        self._may_download = may_download
        self._cancelled = False
        self._interrupt: Callable[[], None] | None = None
        self._opened: dict[Hashable, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def run(self, work: Callable[[], _Result]) -> _Result:
        token = _CURRENT.set(self)
        try:
            return work()
        finally:
            _CURRENT.reset(token)
            self._opened.clear()

    def once(self, source: object, settings: Hashable, opener: Callable[[], _Result]) -> _Result:
        """The prompts of a batch may share one source, which is then fetched, held and probed only once."""
        key = id(source), settings
        if key not in self._opened:
            self._opened[key] = source, opener()  # the source is kept, so that its id stays its own
        opened: _Result = self._opened[key][1]
        return opened

    def cancel(self) -> None:
        """From any thread."""
        with self._lock:
            self._cancelled = True
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        if self._cancelled:
            raise MediaError("the request was cancelled")

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """For a wait in which `check` cannot be called."""
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None

    @contextmanager
    def downloading(self) -> Iterator[None]:
        if not self._may_download:
            raise WouldDownload
        started = time.monotonic()
        try:
            yield
        finally:
            self.download_seconds += time.monotonic() - started


_CURRENT: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    """Outside any, one that allows everything and is never cancelled."""
    return _CURRENT.get(None) or Scope()
