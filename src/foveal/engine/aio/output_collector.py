"""Carries deltas from the engine's thread to the event loop of whoever asked."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from foveal.engine.aio.admission import Ticket
from foveal.engine.aio.memory_budget import BYTES_PER_LOGPROB
from foveal.engine.request import Delta
from foveal.errors import FovealError, RequestError


class OutputCollector:
    """Yields a job's index and its delta. Those that a slow reader has not taken are merged."""

    def __init__(self, ticket: Ticket, jobs: int, *, streams: bool) -> None:
        self.ticket = ticket
        self.streams = streams  # if not, it hears only of a job's first token and of its end
        self._unfinished = jobs
        self._pending: dict[int, Delta] = {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        if not (self._unfinished or self._pending):
            raise StopAsyncIteration
        await self.wait()
        index = next(iter(self._pending))
        return index, self._pending.pop(index)

    async def wait(self) -> None:
        """Until there is a delta to take."""
        await self.ticket.until(lambda: self._pending)

    async def whole(self) -> list[Delta]:
        """All of each job, in their order."""
        await self.ticket.until(lambda: not self._unfinished)
        return [self._pending[index] for index in sorted(self._pending)]

    def put(self, index: int, delta: Delta) -> None:
        ticket, budget = self.ticket, self.ticket.budget
        if ticket.has_left:
            return
        ticket.is_waiting = False
        ticket.tally.add(index, delta)
        if claim := ticket.claims.get(index):  # the engine drops the pixels, however slow the reader is
            (budget.release if delta.finished else budget.mark_read)(claim)
        logprobs = sum(len(row) for answer in delta.outputs for row in answer.logprobs or ())
        try:  # as they come, since most answers end far short of their limit
            ticket.charge(logprobs * BYTES_PER_LOGPROB)
        except RequestError as error:
            ticket.fail(RequestError(f"{error} Ask for fewer logprobs, tokens or answers.", "logprobs"))
        except FovealError as error:
            ticket.fail(error)
        self._pending[index] = self._pending[index].add(delta) if index in self._pending else delta
        self._unfinished -= delta.finished
        ticket.is_answered = not self._unfinished
        ticket.changed.set()


def deliver(updates: Iterable[tuple[OutputCollector, int, Delta]]) -> None:
    """From any thread. Each event loop is woken once, however many of its requests moved."""
    by_loop = defaultdict[asyncio.AbstractEventLoop, list[tuple[OutputCollector, int, Delta]]](list)
    for update in updates:
        by_loop[update[0].ticket.loop].append(update)
    for loop, batch in by_loop.items():
        with suppress(RuntimeError):  # the reader's loop has closed
            loop.call_soon_threadsafe(_put_all, batch)


def _put_all(batch: Iterable[tuple[OutputCollector, int, Delta]]) -> None:
    for collector, index, delta in batch:
        collector.put(index, delta)
