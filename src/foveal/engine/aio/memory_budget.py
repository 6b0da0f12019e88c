"""One count of the bytes that requests hold: as they arrived, and as pixels."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass

from foveal.core.step import Pool
from foveal.engine.request import Request
from foveal.errors import OverloadedError
from foveal.prompt.layout import Layout

# Enough to fill the encoder's next step. More would only turn waiting requests into pixels.
MAX_DECODED_AHEAD = 16
_RESERVED_SHARE = 1 / 8  # of the pixels' half, for the first prompts of requests that find the rest full
BYTES_PER_LOGPROB = 400  # as an object, and as text
_BYTES_PER_TOKEN, _LISTS_PER_PROMPT = 8, 8  # each answer keeps one more list of its prompt's ids
_BYTES_PER_ANSWER = 2048  # its sequence, its detokenizer and its part of the reply
DECODER_BYTES_PER_PIXEL = 12  # the decoder's buffer, an upright copy, and the array made of that


@dataclass(eq=False)
class Claim:
    """FitOptions for one prompt's pixels."""

    size: int
    owner: Hashable  # the request, which may have many prompts
    priority: int


class MemoryBudget:
    """Input and pixels each have half, so that neither can shut the other out. Safe from any thread.

    Input that does not fit is refused. Pixels wait their turn, and a claim that could never fit runs alone,
    but for the small ones in the reserve. Those can pass a claim that waits, and cannot delay it.
    """

    def __init__(self, capacity: int) -> None:
        self.input_capacity = capacity // 2
        self._reserve_capacity = int(self.input_capacity * _RESERVED_SHARE)
        self._main_capacity = self.input_capacity - self._reserve_capacity
        self.input_bytes = self.pixel_bytes = 0
        self._waiting: dict[Hashable, deque[tuple[Claim, Callable[[], object]]]] = {}  # by owner, in turn
        self._held: set[Claim] = set()
        self._reserved: set[Claim] = set()  # held in the reserve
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
            self._waiting.setdefault(claim.owner, deque()).append((claim, on_grant))
            self._grant()

    def withdraw(self, owner: Hashable, claims: Container[Claim]) -> None:
        """Those of the claims that are still waiting."""
        with self.lock:
            if others := deque(each for each in self._waiting.get(owner, ()) if each[0] not in claims):
                self._waiting[owner] = others
            else:
                self._waiting.pop(owner, None)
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
            self._reserved.discard(claim)
            if claim in self._held:
                self._held.remove(claim)
                self.pixel_bytes -= claim.size
            self._grant()

    def _grant(self) -> None:
        while self._waiting and (claim := self._choose()):
            queue = self._waiting.pop(claim.owner)
            _, on_grant = queue.popleft()
            if queue:
                self._waiting[claim.owner] = queue
            self._held.add(claim)
            self._ahead.add(claim)
            self.pixel_bytes += claim.size
            on_grant()

    def _choose(self) -> Claim | None:
        """Every request gets one prompt decoded before any gets two, even if one has filled `_ahead`."""
        owners_ahead = {claim.owner for claim in self._ahead}
        if len(owners_ahead) >= MAX_DECODED_AHEAD:
            return None
        barred = owners_ahead if len(self._ahead) >= MAX_DECODED_AHEAD else ()
        held = Counter(claim.owner for claim in self._held)
        heads = [queue[0][0] for owner, queue in self._waiting.items() if owner not in barred]
        heads.sort(key=lambda claim: (claim.owner in held, claim.priority, held[claim.owner]))
        reserved = sum(claim.size for claim in self._reserved)
        main = self.pixel_bytes - reserved
        if heads and (not main or main + heads[0].size <= self._main_capacity):
            return heads[0]
        for claim in heads:
            if claim.owner not in held and reserved + claim.size <= self._reserve_capacity:
                self._reserved.add(claim)
                return claim
        return None


def peak_pixel_bytes(layout: Layout) -> int:
    """An estimate: items are decoded one at a time, and only their resized pixels are kept."""
    entries = [entry for entry in layout.items if not entry.dropped]
    largest = max((entry.item.media.width * entry.item.media.height for entry in entries), default=0)
    # An image counts twice, for its overview.
    kept = sum(e.plan.size[0] * e.plan.size[1] * (len(e.clip.indices) if e.clip else 2) for e in entries)
    return DECODER_BYTES_PER_PIXEL * largest + 3 * kept + sum(entry.plan.unit_bytes for entry in entries)


def result_bytes(request: Request, max_length: int, bytes_per_value: int) -> int:
    """What a planned request's reply will take, apart from its answers' logprobs and a head's output."""
    params, tokens = request.params, len(request.planned.layout.token_ids)
    logprobs = 0 if params.prompt_logprobs is None else params.n * (params.prompt_logprobs + 1)
    per_token = _BYTES_PER_TOKEN * (params.n + _LISTS_PER_PROMPT) + BYTES_PER_LOGPROB * logprobs
    values = 0
    if isinstance(pool := request.readout, Pool):
        rows = min(tokens + (params.max_tokens or 0), max_length) if pool.kind == "ALL" else 1
        values = rows * pool.dimensions
    # Its text is kept whole and in stretches, even where most of its tokens were cut.
    text = 2 * sys.getsizeof(request.planned.layout.outline.text)
    return params.n * _BYTES_PER_ANSWER + text + tokens * per_token + values * bytes_per_value
