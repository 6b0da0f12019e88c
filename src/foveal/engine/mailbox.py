"""Carries a request's outputs from the engine's thread to an event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from foveal.errors import FovealError
from foveal.outputs import RequestOutput

Update: TypeAlias = RequestOutput | FovealError


class Mailbox:
    """Holds only the newest snapshot, so a slow reader costs no memory and misses nothing."""

    def __init__(self, *, streams: bool) -> None:
        self.streams = streams  # if not, it hears only of the first token and of the end
        self.loop = asyncio.get_running_loop()
        self._filled = asyncio.Event()
        self._newest: Update

    def put(self, update: Update) -> None:
        self._newest = update
        self._filled.set()

    async def take(self) -> RequestOutput:
        await self._filled.wait()
        self._filled.clear()
        if isinstance(self._newest, FovealError):
            raise self._newest
        return self._newest


def deliver(updates: Iterable[tuple[Mailbox, Update]]) -> None:
    """From any thread. Each loop is woken once, however many of its requests moved."""
    by_loop = defaultdict(list)
    for mailbox, update in updates:
        by_loop[mailbox.loop].append((mailbox, update))
    for loop, batch in by_loop.items():
        with suppress(RuntimeError):  # the reader's loop has closed
            loop.call_soon_threadsafe(_put_all, batch)


def _put_all(batch: Iterable[tuple[Mailbox, Update]]) -> None:
    for mailbox, update in batch:
        mailbox.put(update)
