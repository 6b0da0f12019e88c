"""Adapters in the back end's own form."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from itertools import groupby

from foveal.core.lora import Adapter
from foveal.ops.backend import AdapterRows, Backend, Packed


class PackedAdapters:
    """Each is packed when it is first used, and goes when the engine and its requests let go of it."""

    def __init__(self, backend: Backend) -> None:
        self._ops = backend
        self._packed: weakref.WeakKeyDictionary[Adapter, Packed] = weakref.WeakKeyDictionary()

    def for_rows(self, rows: Iterable[tuple[Adapter | None, int]]) -> Sequence[AdapterRows]:
        """From each sequence's adapter and number of rows, in the batch's order."""
        runs, first = [], 0
        for adapter, members in groupby(rows, key=lambda member: member[0]):
            length = sum(count for _, count in members)
            if adapter is not None:
                if adapter not in self._packed:
                    self._packed[adapter] = self._ops.pack_adapter(adapter.updates)
                runs.append(AdapterRows(first, length, self._packed[adapter]))
            first += length
        return runs

    def for_all_rows(self, adapter: Adapter | None) -> Sequence[AdapterRows]:
        return self.for_rows([(adapter, sys.maxsize // 2)])
