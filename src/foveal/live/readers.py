"""Bytes that are still to come, for FFmpeg. A read waits for them, and neither reader can seek."""

import math
import os
import select
import threading
import time
from typing import BinaryIO

from foveal.utils.notices import logger, notice_once

_POLL_SECONDS = 0.05


class PipeReader:
    def __init__(self, descriptor: int, patience: float, stopped: threading.Event) -> None:
        self._descriptor, self._patience, self._stopped = descriptor, patience, stopped

    def read(self, count: int) -> bytes:
        late = time.monotonic() + self._patience
        while not self._stopped.is_set():
            if time.monotonic() > late:
                logger.warning("The pipe has been silent for %g s. Waiting for it.", self._patience)
                late = math.inf
            if select.select([self._descriptor], [], [], _POLL_SECONDS)[0]:
                return os.read(self._descriptor, count)
        return b""


class GrowingReader:
    """The file has ended once nothing has been written to it for `patience` seconds."""

    def __init__(self, file: BinaryIO, patience: float, stopped: threading.Event) -> None:
        self._descriptor, self._patience, self._stopped = file.fileno(), patience, stopped
        self._size = (status := os.fstat(self._descriptor)).st_size
        self._grew_at = time.monotonic() - max(0.0, time.time() - status.st_mtime)

    def read(self, count: int) -> bytes:
        began = time.monotonic()
        while not self._stopped.is_set():
            if (size := os.fstat(self._descriptor).st_size) > self._size:
                self._size, self._grew_at = size, time.monotonic()
            data = os.read(self._descriptor, count)
            if data or time.monotonic() - self._grew_at >= self._patience:
                return data
            if time.monotonic() - began > 2:
                notice_once(
                    f"The file may still grow, and is followed until it rests for {self._patience:g} s."
                )
            self._stopped.wait(_POLL_SECONDS)
        return b""
