"""Each contestant has a process of its own, so that its memory and its threads are its own."""

import multiprocessing
import resource
import signal
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from foveal.bench.inputs import Inputs
from foveal.bench.workloads import WORKLOADS, Contestant, Figure, Question, Work

_contestant: Contestant  # of this process


@dataclass(frozen=True)
class Start:
    seconds: float  # from a new process to a first answer, imports included
    peak_bytes: int
    modalities: frozenset[str]


class Entrant:
    def __init__(
        self,
        name: str,
        kind: Literal["foveal", "transformers", "peer"],
        source: str,
        options: Mapping[str, Any],
    ) -> None:
        self.name, self.is_local = name, kind != "peer"
        self._arguments = kind, source, options
        # Ctrl-C reaches this process too, and should end it at once, without a traceback.
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))

    def start(self) -> Start:
        began = time.perf_counter()
        modalities = self._pool.submit(_start, *self._arguments).result()
        return Start(time.perf_counter() - began, self.peak_bytes(), modalities)

    def run(self, workload: str, inputs: Inputs) -> Figure:
        return self._pool.submit(_run, workload, inputs).result()

    def last_work(self) -> Work:
        """Only foveal's is counted."""
        return self._pool.submit(_last_work).result()

    def peak_bytes(self) -> int:
        return self._pool.submit(_peak_bytes).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start(kind: str, source: str, options: Mapping[str, Any]) -> frozenset[str]:
    global _contestant
    modalities: frozenset[str] = frozenset()
    if kind == "foveal":
        from foveal.bench.own import Foveal

        _contestant = own = Foveal(source, options)
        modalities = own.modalities
    elif kind == "transformers":
        from foveal.bench.reference import Transformers

        _contestant = Transformers(source, options)
    else:
        from foveal.bench.peer import Peer

        _contestant = Peer(source)
    _contestant.ask([Question("Hello", tokens=2)])
    return modalities


def _run(workload: str, inputs: Inputs) -> Figure:
    return WORKLOADS[workload].run(_contestant, inputs)


def _last_work() -> Work:
    from foveal.bench.own import Foveal

    assert isinstance(_contestant, Foveal)
    return _contestant.last_work()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
