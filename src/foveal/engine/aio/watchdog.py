"""Notices a step that does not return."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STALL_SECONDS = 300.0  # a large model's step on a small CPU can take minutes
TICK_SECONDS = 1.0


class Watchdog:
    """It counts its own ticks, and not the clock's, so that a process can be suspended and resumed."""

    def __init__(self, on_stall: Callable[[str], None]) -> None:
        self.error: str | None = None  # for as long as the step is stalled
        self._on_stall = on_stall
        self._waited: float | None = None  # for the step in progress, if there is one
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self.thread = threading.Thread(target=self._watch, name="foveal-watchdog", daemon=True)
        self.thread.start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._waited = 0.0
        try:
            yield
        finally:
            with self._lock:
                self._waited = self.error = None

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            with self._lock:
                if self._waited is None or self.error:
                    continue
                self._waited += TICK_SECONDS
                if self._waited <= STALL_SECONDS:
                    continue
                error = self.error = (
                    f"The engine has been in one step for more than {STALL_SECONDS:g} s. Restart it, "
                    "with a lower max_num_batched_tokens if the model is only slow."
                )
            self._on_stall(error)
