"""A request before the engine has it: bounded threads, deadlines, and one place that releases everything."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from foveal.engine.budget import Claim, MemoryBudget, OverloadedError
from foveal.engine.metrics import Metrics
from foveal.errors import EngineError, MediaError, RequestError
from foveal.media.limits import MediaLimits
from foveal.media.scope import Scope, WouldDownload
from foveal.platform import usable_cores
from foveal.prompt.planner import Planned, Prepared

_PLANNING_THREADS, _DOWNLOADING_THREADS = 4, 32
_DECODER_BYTES_PER_PIXEL = 12  # the decoder's buffer, an upright copy, and the array made of that
_Result = TypeVar("_Result")


class Intake:
    """Planning, downloading and decoding have a pool each, so that a jam in one does not stop the others."""

    def __init__(self, memory_bytes: int, limits: MediaLimits, statistics: Metrics) -> None:
        self.budget = MemoryBudget(memory_bytes)
        self.limits = limits
        self.statistics = statistics
        self.tickets: set[Ticket] = set()
        decoders = min(8, max(2, usable_cores() // 2))  # the model needs the cores too
        self.planning = ThreadPoolExecutor(_PLANNING_THREADS, "foveal-plan")
        self.downloading = ThreadPoolExecutor(_DOWNLOADING_THREADS, "foveal-download")
        self.decoding = ThreadPoolExecutor(decoders, "foveal-decode")

    def admit(self, max_requests: int | None = None) -> "Ticket":
        """Without `max_requests` the caller is this program, whose input is its own to bound."""
        if max_requests is not None and len(self.tickets) >= max_requests:
            raise OverloadedError(
                f"{max_requests} requests are in progress (max-num-queued-reqs). Try again shortly."
            )
        ticket = Ticket(self, pays_for_input=max_requests is not None)
        self.tickets.add(ticket)
        return ticket

    def close(self) -> None:
        for pool in (self.planning, self.downloading, self.decoding):
            pool.shutdown(wait=False)
        for ticket in list(self.tickets):
            ticket.interrupt()


class Ticket:
    """Owns what one caller's request holds. Every ending leaves through `__exit__`."""

    def __init__(self, intake: Intake, *, pays_for_input: bool) -> None:
        self.arrival_time = time.time()
        self.is_waiting = True  # until the engine has one of its prompts
        self._intake, self._budget, self._pays_for_input = intake, intake.budget, pays_for_input
        self._input_bytes = 0
        self._claims: list[Claim] = []
        self._scopes: set[Scope] = set()  # of the work that a pool has not finished
        self._ended = self._interrupted = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended, self.is_waiting = True, False
        self.interrupt()
        self._settle()

    def interrupt(self) -> None:
        self._interrupted = True
        for scope in list(self._scopes):
            scope.cancel()

    def charge(self, size: int) -> None:
        """For input, before it is kept."""
        if not self._pays_for_input:
            return
        with self._lock:
            if self._input_bytes + size > self._budget.input_capacity:
                raise RequestError(
                    f"The request needs more than the {self._budget.input_capacity:,} bytes that all "
                    "waiting requests may hold (half of request-memory-bytes)."
                )
            self._budget.charge_input(size)
            self._input_bytes += size

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """For all that grows with the input. Work that reaches a URL starts again, in the pool for that."""
        intake, limits = self._intake, self._intake.limits
        seconds = limits.fetch_seconds + limits.decode_seconds
        try:
            return await self._call(intake.planning, Scope(may_download=False), work, seconds)
        except WouldDownload:
            scope = Scope(self.charge)
        try:
            return await self._call(intake.downloading, scope, work, seconds)
        finally:
            intake.statistics.media_fetch.observe(scope.download_seconds)

    async def prepare(
        self, planned: Planned, prepare: Callable[[Planned], Prepared]
    ) -> tuple[Prepared, Claim | None]:
        """Waits until the pixels have room and the model will soon want them."""
        if not planned.layout.items:
            return await self.run(lambda: prepare(planned)), None
        intake = self._intake

        def decode() -> Prepared:
            with intake.statistics.media_decode.time():
                return prepare(planned)

        claim = self._budget.claim(_peak_pixel_bytes(planned))
        self._claims.append(claim)
        await asyncio.wrap_future(claim.granted)
        prepared = await self._call(intake.decoding, Scope(), decode, intake.limits.decode_seconds)
        self._budget.resize(claim, sum(span.unit.pixels.nbytes for span in prepared.prompt.spans))
        return prepared, claim

    async def _call(
        self, pool: ThreadPoolExecutor, scope: Scope, work: Callable[[], _Result], seconds: float
    ) -> _Result:
        loop = asyncio.get_running_loop()
        deadline = asyncio.timeout(None)

        def start_clock() -> None:
            if not left:
                deadline.reschedule(loop.time() + seconds)

        def timed() -> _Result:
            loop.call_soon_threadsafe(start_clock)  # time in the queue is not the request's fault
            return scope.run(work)

        left = False
        try:
            async with deadline:
                return await asyncio.wrap_future(self._submit(pool, scope, timed))
        except Exception:
            if deadline.expired():
                raise MediaError(
                    f"Reading the request took more than {seconds:g} s (media_limits)."
                ) from None
            if self._interrupted:
                raise EngineError("This engine has been closed.") from None
            raise
        finally:
            left = True
            scope.cancel()

    def _submit(self, pool: ThreadPoolExecutor, scope: Scope, work: Callable[[], _Result]) -> Future[_Result]:
        try:
            future = pool.submit(work)
        except RuntimeError:  # the pool has been shut down
            raise EngineError("This engine has been closed.") from None
        self._scopes.add(scope)
        future.add_done_callback(lambda _: self._settle(scope))
        return future

    def _settle(self, finished: Scope | None = None) -> None:
        """A thread that is still winding down holds memory, so the last one out releases it."""
        with self._lock:
            if finished:
                self._scopes.discard(finished)
            if self._ended and not self._scopes:
                self._budget.release_input(self._input_bytes)
                self._input_bytes = 0
                while self._claims:
                    self._budget.release(self._claims.pop())
                self._intake.tickets.discard(self)


def _peak_pixel_bytes(planned: Planned) -> int:
    """An estimate: items are decoded one at a time, and only their resized pixels are kept."""
    entries = [entry for entry in planned.layout.items if not entry.dropped]
    largest = max(entry.item.media.width * entry.item.media.height for entry in entries)
    # An image counts twice, for its overview.
    kept = sum(e.plan.size[0] * e.plan.size[1] * (len(e.clip.indices) if e.clip else 2) for e in entries)
    return _DECODER_BYTES_PER_PIXEL * largest + 3 * kept
