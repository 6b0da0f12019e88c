"""Chooses the replica that already holds a request's media or its conversation, unless it is overloaded."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from foveal.cluster.traces import Traces

# Answers in one batch share their reading of the weights, so a few more cost less than encoding again.
TOLERATED_EXCESS = 8
_REMEMBERED = 2**16  # traces for each replica


class Affinity:
    def __init__(self, replicas: int) -> None:
        self._loads = [0] * replicas
        self._held: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]
        self._strangers = [0] * replicas  # when each last took a request that it held nothing of
        self._clock = 0

    @contextmanager
    def assigned(self, traces: Traces, ready: Sequence[int]) -> Iterator[int]:
        """The request counts towards that replica's load until the block ends."""
        limit = 2 * min(self._loads[index] for index in ready) + TOLERATED_EXCESS
        matches = {index: self._match(index, traces) for index in ready if self._loads[index] < limit}
        chosen = max(matches, key=lambda i: (matches[i], -self._loads[i], -self._strangers[i]))
        if not any(matches[chosen]):
            self._clock += 1
            self._strangers[chosen] = self._clock
        self._remember(chosen, traces)
        self._loads[chosen] += 1
        try:
            yield chosen
        finally:
            self._loads[chosen] -= 1

    def forget(self, index: int) -> None:
        self._held[index].clear()

    def _match(self, index: int, traces: Traces) -> tuple[int, int]:
        held = self._held[index]
        depths = (depth for depth, prefix in enumerate(traces.prefixes, 1) if prefix in held)
        return sum(item in held for item in traces.media), max(depths, default=0)

    def _remember(self, index: int, traces: Traces) -> None:
        """Only the whole prompt, or a shared system message would draw everyone to one replica."""
        held = self._held[index]
        for trace in (*traces.media, *traces.prefixes[-1:]):
            held[trace] = None
            held.move_to_end(trace)
        while len(held) > _REMEMBERED:
            held.popitem(last=False)
