"""Records work on fixed buffers once, and replays it as one launch."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

_MOST_GRAPHS = 48


class _EagerGraph(NamedTuple):
    """Stands in on a CPU. Like a graph, it repeats the work that it was first given."""

    replay: Callable[[], None]


class Graphs:
    """All share one pool for their activations, so work must leave its result in a buffer of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | _EagerGraph] = {}  # the longest idle first
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """`key` must cover all that `work` takes from Python, shapes included."""
        if key in self._graphs:
            self._graphs[key] = self._graphs.pop(key)
            self._graphs[key].replay()
            return
        work()  # which also compiles its kernels: that cannot be recorded
        self._graphs[key] = self._record(work)
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph | _EagerGraph:
        if self._stream is None:
            return _EagerGraph(work)
        graph = torch.cuda.CUDAGraph()
        # A pool goes with its last graph, so it is taken from one that lives.
        pool = next((old.pool() for old in self._graphs.values() if not isinstance(old, _EagerGraph)), None)
        with torch.cuda.device(self._device), torch.cuda.graph(graph, pool, self._stream, "thread_local"):
            work()
        return graph
