"""Whose sequence starts next, whose is pre-empted, and whose prompt goes first in a step."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from foveal.scheduler.sequence import Sequence


class _Rank(NamedTuple):
    """Of a sequence's claim to a slot and to pages. The lowest starts first and is pre-empted last."""

    is_extra: bool  # every request gets one sequence before any gets two
    priority: int
    ordinal: int  # among those of its request
    place: int


class Wait(NamedTuple):
    """A sequence waits for a prefix that another is computing."""

    sequence: Sequence
    provider: Sequence
    tokens: int  # of the waiting one, that no cache has yet


@dataclass
class _Group:
    """The sequences of one request that have one priority."""

    priority: int
    place: int  # in the queue, to whose back it goes whenever one of them starts
    size: int = 0  # the tokens that they had left to compute as they started
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    running: dict[int, Sequence] = field(default_factory=dict)

    @property
    def backlog(self) -> int:
        return sum(len(s.token_ids) - s.computed for s in self.running.values() if not s.is_decoding)

    def next_rank(self, passed: int = 0) -> _Rank:
        ordinal = len(self.running) + passed
        return _Rank(ordinal > 0, self.priority, ordinal, self.place)


class FairQueue:
    """Shares between requests, however many sequences each has. Those of one request go in order."""

    def __init__(self) -> None:
        self.waiting: dict[int, Sequence] = {}
        self.running: dict[int, Sequence] = {}  # in the order in which they started
        self._groups: dict[Hashable, _Group] = {}
        self._places = count()

    @property
    def is_contested(self) -> bool:
        return len(self._groups) > 1

    def add(self, sequence: Sequence) -> None:
        if sequence.group not in self._groups:
            self._groups[sequence.group] = _Group(sequence.priority, next(self._places))
        self._groups[sequence.group].waiting[sequence.id] = self.waiting[sequence.id] = sequence

    def start(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        del group.waiting[sequence.id], self.waiting[sequence.id]
        group.running[sequence.id] = self.running[sequence.id] = sequence
        sequence.place, group.place = group.place, next(self._places)
        group.size += len(sequence.token_ids) - sequence.computed

    def put_back(self, sequence: Sequence) -> None:
        """At the place that it had."""
        group = self._groups[sequence.group]
        del group.running[sequence.id], self.running[sequence.id]
        self.add(sequence)
        group.waiting.move_to_end(sequence.id, last=False)
        group.place = min(group.place, sequence.place)

    def remove(self, sequence: Sequence) -> None:
        if group := self._groups.get(sequence.group):
            for sequences in (group.waiting, group.running, self.waiting, self.running):
                sequences.pop(sequence.id, None)
            if not (group.waiting or group.running):
                del self._groups[sequence.group]

    def next_to_start(self, most_passed: int, backlog: float = math.inf) -> Iterator[Sequence]:
        """Each is started or passed. A request stops once its running prompts have `backlog` tokens left."""
        heap = [(group.next_rank(), 0, group) for group in self._groups.values() if group.waiting]
        heapq.heapify(heap)
        while heap and most_passed:
            _, passed, group = heapq.heappop(heap)
            if passed < len(group.waiting) and group.backlog < backlog:
                yield (sequence := next(islice(group.waiting.values(), passed, None)))
                if sequence.id in group.waiting:
                    passed, most_passed = passed + 1, most_passed - 1
                heapq.heappush(heap, (group.next_rank(passed), passed, group))

    def passers_of(self, sequence: Sequence) -> list[Sequence]:
        """Those that run, though they were behind this waiting one in the queue."""
        place = self._groups[sequence.group].place
        return [each for each in self.running.values() if each.place > place]

    def next_to_preempt(self) -> Sequence:
        """For a running sequence that lacks a page."""
        return max(self._ranked_running(lambda _: False))[1]

    def yielding_to(self, sequence: Sequence, is_spared: Callable[[Sequence], bool]) -> list[Sequence]:
        """Those that may be pre-empted so that it can start, the first choice first.

        No two requests can take room from each other in turn: a request takes from an equal only if that
        has over twice as many sequences, and takes another's last only if it is ahead in the queue.
        """
        group = self._groups[sequence.group]
        held, own = len(group.running), group.next_rank()

        def yields(rank: _Rank) -> bool:
            if not held:
                return rank > own
            return rank.is_extra and (rank.priority, rank.ordinal) > (sequence.priority, 2 * held)

        ranked = [each for each in self._ranked_running(is_spared) if yields(each[0])]
        return [victim for _, victim in sorted(ranked, reverse=True)]

    def prompts_in_order(
        self, prompts: Iterable[Sequence], turn: int, waits: Iterable[Wait]
    ) -> list[Sequence]:
        """Turns alternate between the smallest request first, and the oldest sequence first.

        So a small request passes a large one, none starves, and equal ones finish one after the other.
        Every fourth turn ignores priority, or a large, urgent request would shut out the rest.
        """

        def key(sequence: Sequence, place: int, tokens: int = 0) -> tuple[int, ...]:
            size = 0 if turn % 2 else self._groups[sequence.group].size + tokens
            return 0 if turn % 4 == 2 else sequence.priority, size, sequence.priority, place

        keys = {each: key(each, each.place) for each in prompts}
        for sequence, provider, tokens in waits:  # it works for both
            if provider in keys and provider.group != sequence.group:
                lent = key(sequence, self._groups[sequence.group].place, tokens)
                keys[provider] = min(keys[provider], lent)
        return sorted(keys, key=keys.__getitem__)

    def _ranked_running(self, is_spared: Callable[[Sequence], bool]) -> Iterator[tuple[_Rank, Sequence]]:
        for group in self._groups.values():
            for ordinal, each in enumerate(sorted(group.running.values(), key=is_spared, reverse=True)):
                yield _Rank(ordinal > 0, each.priority, ordinal, each.place), each
