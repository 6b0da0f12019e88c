"""Which encoded units the worker holds."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from foveal.core.units import Unit


class EncoderCache:
    """`capacity` bounds the rows of units that no sequence is reading. Pinned units are on top of that,
    so a unit of any size can run; a step's token budget bounds how many there are."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evicted: list[bytes] = []  # the worker has yet to hear of these
        self.unfinished: dict[bytes, Unit] = {}  # a step ran out of time before it had encoded these
        self._pins: Counter[bytes] = Counter()
        self._encoded: set[bytes] = set()
        self._idle: OrderedDict[bytes, int] = OrderedDict()  # with their rows, the longest idle first
        self._idle_rows = 0

    @property
    def pinned(self) -> int:
        return len(self._pins)

    def has(self, unit: Unit) -> bool:
        return unit.digest in self._encoded

    def mark_unfinished(self, unit: Unit) -> None:
        if unit.digest in self._pins:
            self.unfinished[unit.digest] = unit

    def mark_encoded(self, unit: Unit) -> None:
        self.unfinished.pop(unit.digest, None)
        if unit.digest not in self.evicted:  # its readers left while it was being encoded
            self._encoded.add(unit.digest)

    def pin(self, unit: Unit) -> None:
        self._pins[unit.digest] += 1
        self._idle_rows -= self._idle.pop(unit.digest, 0)

    def unpin(self, unit: Unit) -> None:
        self._pins[unit.digest] -= 1
        if self._pins[unit.digest]:
            return
        del self._pins[unit.digest]
        self.unfinished.pop(unit.digest, None)
        if self.has(unit):
            self._idle[unit.digest] = unit.rows
            self._idle_rows += unit.rows
            self._shrink(self.capacity)
        else:
            self.evicted.append(unit.digest)  # an interrupted step may have left it with the worker

    def forget(self) -> None:
        self._shrink(0)

    def drop(self, digests: Iterable[bytes]) -> None:
        """Those that no sequence is reading."""
        for digest in digests:
            if digest in self._idle:
                self._idle_rows -= self._idle.pop(digest)
                self._encoded.remove(digest)
                self.evicted.append(digest)

    def _shrink(self, rows: int) -> None:
        while self._idle_rows > rows:
            self.drop([next(iter(self._idle))])
