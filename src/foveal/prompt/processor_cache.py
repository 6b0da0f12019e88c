"""Remembers the units cut from a source, so that a repeat skips decoding, resizing and hashing."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from foveal.core.units import Unit


class ProcessorCache:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._entries: OrderedDict[Hashable, Sequence[Unit]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Sequence[Unit] | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, units: Sequence[Unit]) -> None:
        with self._lock:
            if key in self._entries or _size(units) > self.capacity_bytes:
                return
            self._entries[key] = units
            self._bytes += _size(units)
            while self._bytes > self.capacity_bytes:
                self._bytes -= _size(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


def _size(units: Sequence[Unit]) -> int:
    return sum(unit.pixel_bytes for unit in units)
