"""One count of the bytes that requests hold: as they arrived, and as pixels."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from foveal.engine.request import Request
from foveal.errors import FovealError
from foveal.prompt.layout import Layout
from foveal.step import Pool

# Enough to fill the encoder's next step. More would only turn waiting requests into pixels.
MAX_DECODED_AHEAD = 16
BYTES_PER_LOGPROB = 400  # as an object, and as text
_BYTES_PER_TOKEN, _LISTS_PER_PROMPT = 8, 8  # each answer keeps one more list of its prompt's ids
_BYTES_PER_ANSWER = 2048  # its sequence, its detokenizer and its part of the reply
_DECODER_BYTES_PER_PIXEL = 12  # the decoder's buffer, an upright copy, and the array made of that


class OverloadedError(FovealError):
    """There is no room for a request now, though there may be soon."""


@dataclass(eq=False)
class Claim:
    """Room for one prompt's pixels."""

    size: int


class MemoryBudget:
    """Input and pixels each have half, so that neither can shut the other out. Safe from any thread.

    Input that does not fit is refused. Pixels wait their turn, and a claim that could never fit runs alone.
    """

    def __init__(self, capacity: int) -> None:
        self.input_capacity = self._pixel_capacity = capacity // 2
        self.input_bytes = self.pixel_bytes = 0
        self._waiting: dict[Claim, Callable[[], object]] = {}  # in order
        self._held: set[Claim] = set()
        self._ahead: set[Claim] = set()  # held for prompts that the model has yet to read
        self.lock = threading.RLock()  # tickets share it, as one's release starts another's decoding

    def charge_input(self, size: int) -> None:
        with self.lock:
            if self.input_bytes + size > self.input_capacity:
                raise OverloadedError("The memory for waiting requests is full. Try again shortly.")
            self.input_bytes += size

    def release_input(self, size: int) -> None:
        with self.lock:
            self.input_bytes -= size

    def request(self, claim: Claim, on_grant: Callable[[], object]) -> None:
        with self.lock:
            self._waiting[claim] = on_grant
            self._grant()

    def withdraw(self, claims: Iterable[Claim]) -> None:
        """Those that are still waiting."""
        with self.lock:
            for claim in claims:
                self._waiting.pop(claim, None)
            self._grant()

    def resize(self, claim: Claim, size: int) -> None:
        with self.lock:
            if claim in self._held:
                self.pixel_bytes += size - claim.size
                claim.size = size
                self._grant()

    def mark_read(self, claim: Claim) -> None:
        with self.lock:
            self._ahead.discard(claim)
            self._grant()

    def release(self, claim: Claim) -> None:
        """It may be repeated."""
        with self.lock:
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
            self._held.add(claim)
            self._ahead.add(claim)
            self.pixel_bytes += claim.size
            self._waiting.pop(claim)()


def peak_pixel_bytes(layout: Layout) -> int:
    """An estimate: items are decoded one at a time, and only their resized pixels are kept."""
    entries = [entry for entry in layout.items if not entry.dropped]
    largest = max(entry.item.media.width * entry.item.media.height for entry in entries)
    # An image counts twice, for its overview.
    kept = sum(e.plan.size[0] * e.plan.size[1] * (len(e.clip.indices) if e.clip else 2) for e in entries)
    return _DECODER_BYTES_PER_PIXEL * largest + 3 * kept


def result_bytes(request: Request, max_length: int, bytes_per_value: int) -> int:
    """What a planned request's reply will take, apart from its answers' logprobs and a head's output."""
    params, tokens = request.params, len(request.planned.layout.token_ids)
    logprobs = 0 if params.prompt_logprobs is None else params.n * (params.prompt_logprobs + 1)
    per_token = _BYTES_PER_TOKEN * (params.n + _LISTS_PER_PROMPT) + BYTES_PER_LOGPROB * logprobs
    values = 0
    if isinstance(pool := request.readout, Pool):
        rows = min(tokens + (params.max_tokens or 0), max_length) if pool.kind == "ALL" else 1
        values = rows * pool.dimensions
    return params.n * _BYTES_PER_ANSWER + tokens * per_token + values * bytes_per_value
