"""Bytes that are still to come, for FFmpeg. A read waits for them, and no reader can seek."""

import math
import os
import select
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from foveal.utils.notices import logger, notice_once

_POLL_SECONDS = 0.05
_REMEMBERED_BYTES = 1024
_MOST_PATCHED_BYTES = 32  # A recorder may go back to fill in a length.


class Reader(ABC):
    is_rewritten = False
    """It has ended because other bytes have taken the place of those that were read."""

    def __init__(self, descriptor: int, patience: float, stopped: threading.Event) -> None:
        self._descriptor, self._patience, self._stopped = descriptor, patience, stopped
        self.position = 0

    def read(self, count: int) -> bytes:
        data = self._next(count)
        self.position += len(data)
        return data

    @abstractmethod
    def _next(self, count: int) -> bytes: ...


class PipeReader(Reader):
    def _next(self, count: int) -> bytes:
        late = time.monotonic() + self._patience
        while not self._stopped.is_set():
            if time.monotonic() > late:
                logger.warning("The pipe has been silent for %g s. Waiting for it.", self._patience)
                late = math.inf
            if select.select([self._descriptor], [], [], _POLL_SECONDS)[0]:
                return os.read(self._descriptor, count)
        return b""


class GrowingReader(Reader):
    """The file has ended once nothing has been written to it for `patience` seconds."""

    def __init__(self, descriptor: int, patience: float, stopped: threading.Event, path: str | None) -> None:
        super().__init__(descriptor, patience, stopped)
        self._path, self._last = path, b""
        self._size = (status := os.fstat(descriptor)).st_size
        self._grew_at = time.monotonic() - max(0.0, time.time() - status.st_mtime)

    def _next(self, count: int) -> bytes:
        began = time.monotonic()
        while not self._stopped.is_set() and not self.is_rewritten:
            if (size := os.fstat(self._descriptor).st_size) > self._size:
                self._size, self._grew_at = size, time.monotonic()
            data = os.pread(self._descriptor, count, self.position)
            if self._is_overwritten() or (not data and self._is_replaced()):
                self.is_rewritten = True
            elif data or time.monotonic() - self._grew_at >= self._patience:
                self._last = (self._last + data)[-_REMEMBERED_BYTES:]
                return data
            elif not self._stopped.wait(_POLL_SECONDS) and time.monotonic() - began > 2:
                notice_once(
                    f"The file may still grow, and is followed until it rests for {self._patience:g} s."
                )
        return b""

    def _is_overwritten(self) -> bool:
        now = os.pread(self._descriptor, len(self._last), self.position - len(self._last))
        return len(now) < len(self._last) or sum(map(int.__ne__, now, self._last)) > _MOST_PATCHED_BYTES

    def _is_replaced(self) -> bool:
        with suppress(OSError):  # The next file may not be there yet.
            return bool(self._path and not os.path.samestat(os.stat(self._path), os.fstat(self._descriptor)))  # noqa: PTH116
        return False
