"""Admission control for async callers: bounds on requests, memory, threads, downloads and time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

from foveal.engine.aio.memory_budget import Claim, MemoryBudget
from foveal.engine.aio.tally import Tally
from foveal.engine.engine import CLOSED
from foveal.errors import EngineError, MediaError, OverloadedError, RequestError
from foveal.media.cancellation import excuse_wait, is_cancelled
from foveal.media.limits import MediaLimits
from foveal.utils.platform import usable_cores
from foveal.utils.shortages import shortage_behind

_PLANNING_THREADS = 4
_DOWNLOADING_REQUESTS = 32
_Result = TypeVar("_Result")

cache_owner: ContextVar[str] = ContextVar("cache_owner", default="")
"""Whose requests these are. Those of two owners share nothing in any cache, whatever their `cache_salt`.

A server sets it for each API key, and it reaches every call of `AsyncLLM` that a route or its tasks make.
"""


class Admission:
    """Planning and preprocessing each have a pool for large requests, so that those hold up no others."""

    def __init__(self, memory_bytes: int, limits: MediaLimits) -> None:
        self.budget = MemoryBudget(memory_bytes)
        self.limits = limits
        self.tickets: set[Ticket] = set()
        threads = min(8, max(2, usable_cores() // 2))  # the model needs the cores too
        # By whether the work is large.
        self.planning = {each: ThreadPoolExecutor(_PLANNING_THREADS, "foveal-plan") for each in (False, True)}
        self.preprocessing = {
            each: ThreadPoolExecutor(threads, "foveal-preprocess") for each in (False, True)
        }
        self.downloading = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    def admit(self, max_requests: int | None = None) -> "Ticket":
        """Without `max_requests` the caller is this program, whose input is its own to bound."""
        self._check_room(max_requests)
        ticket = Ticket(self, pays_for_input=max_requests is not None)
        self.tickets.add(ticket)
        return ticket

    def admit_part(self, whole: "Ticket") -> "Ticket":
        """It shares the other's place in the queue and its turns, but can fail and leave by itself."""
        ticket = Ticket(self, pays_for_input=True, whole=whole)
        self.tickets.add(ticket)
        return ticket

    @contextmanager
    def uploading(self, ticket: "Ticket", max_requests: int) -> Iterator[None]:
        """Meanwhile it pays for its bytes but has no place in the queue, which stalled clients would fill."""
        self.tickets.remove(ticket)
        yield
        self._check_room(max_requests)
        self.tickets.add(ticket)

    def close(self) -> None:
        for pool in (*self.planning.values(), *self.preprocessing.values()):
            pool.shutdown(wait=False)
        self.fail_unanswered(CLOSED)

    def fail_unanswered(self, message: str) -> None:
        for ticket in list(self.tickets):
            if not ticket.is_answered:
                ticket.fail(EngineError(message))

    def _check_room(self, max_requests: int | None) -> None:
        if max_requests is None or len(self.tickets) < max_requests:
            return
        if len({each.whole for each in list(self.tickets) if not each.whole.is_delivered}) >= max_requests:
            raise OverloadedError(
                f"{max_requests} requests are in progress (max-num-queued-reqs). Try again shortly."
            )


class Ticket:
    """Owns what one caller's request holds. Every ending leaves through `__exit__`, on its event loop."""

    def __init__(self, admission: Admission, *, pays_for_input: bool, whole: "Ticket | None" = None) -> None:
        self._whole = whole
        self.arrival_time = time.time()
        self.loop, self.owner = asyncio.get_running_loop(), cache_owner.get()
        self.is_small = True  # so that reading it would not hold up the event loop
        self.is_large = False  # its media or its many prompts may keep a thread for long
        self.is_waiting = True  # until the engine has one of its prompts
        self.is_wanted = True  # once it is not, the engine aborts its prompts before the next step
        self.is_answered = False  # all of its answers have ended, though they may be unread
        self.is_delivered = False  # its client may ask again before it has left
        self.changed = asyncio.Event()  # for `until`
        self.claims: dict[int, Claim] = {}  # by the prompt's index
        self.budget, self.tally = admission.budget, Tally()
        self._admission, self._pays_for_input = admission, pays_for_input
        self._seconds = admission.limits.fetch_seconds + admission.limits.decode_seconds
        self._input_bytes = 0
        self._is_cancelled = False
        self._working: set[Future[Any]] = set()
        self._deadlines: list[asyncio.TimerHandle] = []
        self._error: BaseException | None = None
        self.has_left = False

    @property
    def whole(self) -> "Ticket":
        """The request of which it is a part, or else itself."""
        return self._whole or self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()
        if self._whole:
            self._whole.tally.include(self.tally)
        self._error, self.has_left, self.is_waiting = None, True, False
        for deadline in self._deadlines:
            deadline.cancel()
        self._settle()

    def fail(self, error: BaseException) -> None:
        """From any thread. The first error stops all of its work, and is raised to whoever waits."""
        with self.budget.lock:
            if not self._is_cancelled:
                self._error = error
                self._cancel()
        self._on_loop(self.changed.set)

    def charge(self, size: int) -> None:
        """For input and for results, before they are kept."""
        if not self._pays_for_input:
            return
        with self.budget.lock:
            if self._input_bytes + size > self.budget.input_capacity:
                raise RequestError(
                    f"The request needs more than the {self.budget.input_capacity:,} bytes that all "
                    "waiting requests may hold (half of request-memory-bytes)."
                )
            self.budget.charge_input(size)
            self._input_bytes += size

    async def until(self, condition: Callable[[], object]) -> None:
        while not (self._error or condition()):
            await self.changed.wait()
            self.changed.clear()
        if self._error:
            raise self._error

    async def read(self, work: Callable[[], _Result]) -> _Result:
        """For work that grows with the number of the request's values."""
        return work() if self.is_small else await self.run(work)

    async def run(self, work: Callable[[], _Result], *, is_large: bool = False) -> _Result:
        """For work that may be long, in a planning pool."""
        return await self._wait(asyncio.wrap_future(self.start(work, is_large=is_large)))

    async def fetch(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """For work that waits for the network."""
        turns = self._admission.downloading.setdefault(self.loop, asyncio.Semaphore(_DOWNLOADING_REQUESTS))

        async def in_turn() -> _Result:
            async with turns:
                self._set_deadline(task, self._seconds)
                return await work()

        return await self._wait(task := asyncio.create_task(in_turn()))

    def start(
        self, work: Callable[[], _Result], *, is_large: bool, preprocesses: bool = False
    ) -> Future[_Result]:
        """From any thread, without waiting. If the work fails or is late, the ticket fails."""
        admission, started = self._admission, Future[_Result]()
        seconds = admission.limits.decode_seconds if preprocesses else self._seconds

        def timed() -> _Result:
            waits: list[float] = []  # for a decoder's process
            with self.budget.lock:  # time in the queue is not the request's fault
                self._on_loop(self._set_deadline, started, seconds, waits)
            excuse_wait.set(waits.append)
            is_cancelled.set(lambda: self._is_cancelled)
            return work()

        with self.budget.lock:
            if not self._is_cancelled:
                try:
                    started = (admission.preprocessing if preprocesses else admission.planning)[
                        is_large
                    ].submit(Context().run, timed)
                except RuntimeError as error:  # the pool has been shut down, or cannot start a thread
                    self.fail(EngineError(str(error) if shortage_behind(error) else CLOSED))
                else:
                    self._working.add(started)
                    started.add_done_callback(self._settle)
        return started

    def claim(self, index: int, size: int, preprocess: Callable[[], object], priority: int = 0) -> None:
        """Starts `preprocess` once the prompt's pixels have room, and the model will soon want them."""
        with self.budget.lock:
            if not self._is_cancelled:
                self.claims[index] = claim = Claim(size, self.whole, priority)
                self.budget.request(
                    claim, lambda: self.start(preprocess, is_large=self.is_large, preprocesses=True)
                )

    async def _wait(self, future: asyncio.Future[_Result]) -> _Result:
        future.add_done_callback(lambda _: self.changed.set())
        try:
            await self.until(future.done)
            return future.result()
        finally:
            future.cancel()

    def _set_deadline(
        self, work: Future[Any] | asyncio.Future[Any], seconds: float, waits: Sequence[float] = ()
    ) -> None:
        start = self.loop.time()

        def check() -> None:
            if self.has_left or work.done():
                return
            if (left := start + seconds + sum(waits) - self.loop.time()) <= 0:
                self.fail(MediaError(f"Reading the request took more than {seconds:g} s (media_limits)."))
            else:
                self._deadlines.append(deadline := self.loop.call_later(left, check))
                work.add_done_callback(lambda _: self._on_loop(deadline.cancel))

        check()

    def _on_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            self.loop.call_soon_threadsafe(callback, *arguments)

    def _cancel(self) -> None:
        with self.budget.lock:
            self._is_cancelled, self.is_wanted = True, False
            self.budget.withdraw(self.whole, set(self.claims.values()))
            for future in list(self._working):
                future.cancel()

    def _settle(self, finished: Future[Any] | None = None) -> None:
        """A thread that is still winding down holds memory, so the last one out releases it."""
        if finished and not finished.cancelled() and (error := finished.exception()):
            self.fail(error)
        with self.budget.lock:
            self._working -= {finished}
            # A caller that has stopped reading may be slow to leave, and others wait for these claims.
            while self._is_cancelled and not self._working and self.claims:
                self.budget.release(self.claims.popitem()[1])
            if self.has_left and not self._working:
                self.budget.release_input(self._input_bytes)
                self._input_bytes = 0
                self._admission.tickets.discard(self)
