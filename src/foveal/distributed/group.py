"""The engine's hold on its ranks, which live and die together."""

import os
import pickle
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, Protocol

from foveal.distributed.rpc import Placement
from foveal.errors import EngineError, FovealError

_BLAME_SECONDS = 1.0


class Host(Protocol):
    """Where ranks live."""

    def placements(self) -> Sequence[Placement]: ...

    def call(self, rank: int, message: bytes) -> bytes:
        """Gives what `Rank.answer` gives, and raises if the rank has gone."""

    def wait_for_death(self) -> str:
        """Says which rank ended first, and how."""

    def kill(self) -> None:
        """Ends every rank, and so every call and wait."""


class RankGroup:
    """Ranks wait for each other, so the first failure ends them all, and fails every call from then on."""

    def __init__(self, host: Host, size: int) -> None:
        self.size = size
        self.health_error: str | None = None
        self._host, self._owner = host, os.getpid()
        self._lines = [ThreadPoolExecutor(1, f"foveal-rank-{rank}") for rank in range(size)]
        self._ending = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, name="foveal-ranks", daemon=True)
        self._watcher.start()

    def call(self, rank: int, method: str, *arguments: object) -> Future[Any]:
        """Calls a method of `Rank`. A rank takes its calls one at a time, in order."""
        return self._lines[rank].submit(self._call, rank, pickle.dumps((method, arguments)))

    def call_all(self, method: str, *arguments: object) -> list[Any]:
        return results([self.call(rank, method, *arguments) for rank in range(self.size)])

    def end(self, reason: str = "This engine has been closed.") -> None:
        if os.getpid() != self._owner:  # a forked copy of the engine
            return
        with self._ending:
            if self.health_error is None:
                self.health_error = reason
                self._host.kill()

    def _watch(self) -> None:
        self.end(f"The engine has stopped: {self._host.wait_for_death()}.")

    def _call(self, rank: int, message: bytes) -> Any:
        if self.health_error:
            raise EngineError(self.health_error)
        try:
            reply = pickle.loads(self._host.call(rank, message))
        except Exception as error:
            reply = EngineError(repr(error))
        if not isinstance(reply, FovealError):
            return reply
        if not isinstance(reply, EngineError):  # a refusal, while loading
            raise reply
        self._watcher.join(_BLAME_SECONDS)  # it may only have lost a peer, whose death is the real cause
        self.end(f"The engine has stopped: rank {rank} failed with {reply}")
        raise EngineError(self.health_error)


def results(calls: Iterable[Future[Any]]) -> list[Any]:
    """Raises the first error to come, as the other ranks may be waiting for the one that failed."""
    calls = list(calls)
    for call in as_completed(calls):
        call.result()
    return [call.result() for call in calls]
