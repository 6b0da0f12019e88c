"""One count of the bytes that requests hold: as they arrived, and as pixels."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from foveal.errors import FovealError

DEFAULT_MEMORY_BYTES = 2 * 2**30
# Enough to fill the encoder's next step. More would only turn waiting requests into pixels.
MAX_DECODED_AHEAD = 16


class OverloadedError(FovealError):
    """There is no room for a request now, though there may be soon."""


@dataclass(eq=False)
class Claim:
    """Room for one prompt's pixels."""

    size: int
    granted: Future[None] = field(default_factory=Future)


class MemoryBudget:
    """Input and pixels each have half, so that neither can shut the other out. Safe from any thread.

    Input that does not fit is refused. Pixels wait their turn, and a claim that could never fit runs alone.
    """

    def __init__(self, capacity: int) -> None:
        self.input_capacity = self._pixel_capacity = capacity // 2
        self.input_bytes = self.pixel_bytes = 0
        self._waiting: dict[Claim, None] = {}  # in order
        self._held: set[Claim] = set()
        self._ahead: set[Claim] = set()  # held for prompts that the model has yet to read
        self._lock = threading.RLock()  # a collected stream releases its claim wherever the collector runs

    def charge_input(self, size: int) -> None:
        with self._lock:
            if self.input_bytes + size > self.input_capacity:
                raise OverloadedError("The memory for waiting requests is full. Try again shortly.")
            self.input_bytes += size

    def release_input(self, size: int) -> None:
        with self._lock:
            self.input_bytes -= size

    def claim(self, size: int) -> Claim:
        claim = Claim(size)
        with self._lock:
            self._waiting[claim] = None
            self._grant()
        return claim

    def resize(self, claim: Claim, size: int) -> None:
        with self._lock:
            if claim in self._held:
                self.pixel_bytes += size - claim.size
                claim.size = size
                self._grant()

    def mark_read(self, claim: Claim) -> None:
        with self._lock:
            self._ahead.discard(claim)
            self._grant()

    def release(self, claim: Claim) -> None:
        """At any stage, and it may be repeated."""
        with self._lock:
            self._waiting.pop(claim, None)
            self._ahead.discard(claim)
            if claim in self._held:
                self._held.remove(claim)
                self.pixel_bytes -= claim.size
            self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._ahead) < MAX_DECODED_AHEAD:
            claim = next(iter(self._waiting))
            if self._held and self.pixel_bytes + claim.size > self._pixel_capacity:
                return
            del self._waiting[claim]
            if claim.granted.set_running_or_notify_cancel():
                self._held.add(claim)
                self._ahead.add(claim)
                self.pixel_bytes += claim.size
                claim.granted.set_result(None)
