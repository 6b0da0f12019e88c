"""Sequences and segments as the kernels read them: in tensors, so that one graph serves any."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from foveal.core.step import PAGE_TOKENS, slots_of
from foveal.ops.backend import Heads
from foveal.ops.cuda.transfers import Arrays

# Beyond these the kernels dwarf the cost of launching them, and a graph gains nothing.
ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
NO_SLOT = _NO_SEGMENT = -1
_LOW_TILE, _HIGH_TILE = 16, 64  # the first is the least that a tensor core takes


class Layout(NamedTuple):
    """All are int32. A step that fits a bucket has that many slots and tiles, the last of them padding."""

    slots: Tensor  # [rows]: each row's place in the cache
    tiles: Tensor  # [tiles, 4]: the first row, the rows, the first's index in its sequence, its first page
    pages: Tensor  # all the sequences' page tables, one after another

    @classmethod
    def of(cls, uploaded: Mapping[str, Tensor]) -> Self:
        return cls(*(uploaded[name] for name in cls._fields))


class Segments(NamedTuple):
    """A tower's lengths, in int32. Rows after the last segment belong to none."""

    of_rows: Tensor  # [rows]: each row's segment
    offsets: Tensor  # [segments + 1]

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str, rows: int = 0) -> Self:
        """Padded to `rows`."""
        of_rows = np.repeat([*range(len(lengths)), _NO_SEGMENT], [*lengths, max(0, rows - sum(lengths))])
        return cls(*(torch.from_numpy(x).int().to(device) for x in (of_rows, np.cumsum([0, *lengths]))))


def row_bucket(rows: int) -> int | None:
    return next((bucket for bucket in ROW_BUCKETS if rows <= bucket), None)


def tile_height(rows: int, heads: Heads) -> int:
    """The queries that attend together: some rows of a sequence, by all that share a head of keys."""
    group = heads.query // heads.key_value
    return max(_LOW_TILE if row_bucket(rows) else _HIGH_TILE, 1 << (group - 1).bit_length())


def lay_out(
    starts: Sequence[int], counts: Sequence[int], pages: Sequence[Sequence[int]], *heads: Heads
) -> Arrays:
    """The arrays of a `Layout` for layers with any of `heads`: a tile has as many rows as all can take."""
    rows = sum(counts)
    tile_rows = min((tile_height(rows, each) // (each.query // each.key_value) for each in heads), default=1)
    tables = [
        table[: -(-(start + count) // PAGE_TOKENS)]
        for start, count, table in zip(starts, counts, pages, strict=True)
    ]
    slots: list[int] = []
    tiles: list[tuple[int, int, int, int]] = []
    first_page = 0
    for start, count, table in zip(starts, counts, tables, strict=True):
        tiles += [
            (len(slots) + done, min(tile_rows, count - done), start + done, first_page)
            for done in range(0, count, tile_rows)
        ]
        slots += slots_of(table, start, start + count)
        first_page += len(table)
    if bucket := row_bucket(rows):
        slots += [NO_SLOT] * (bucket - rows)
        tiles += [(0, 0, 0, 0)] * (bucket - len(tiles))
    return {
        "slots": np.array(slots, np.int32),
        "tiles": np.array(tiles, np.int32),
        "pages": np.fromiter(chain.from_iterable(tables), np.int32, first_page),
    }
