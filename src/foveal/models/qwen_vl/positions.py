"""Rotary positions in time, row and column."""

from collections.abc import Sequence

import numpy as np

from foveal.core.units import Positions
from foveal.prompt.processor import Placed


def grid_positions(length: int, items: Sequence[Sequence[Placed]]) -> Positions:
    """Text counts on all three axes, from one past the largest position before it."""
    positions = np.empty((3, length), np.int64)
    done = upcoming = origin = 0
    for item in items:
        for index, (start, slot) in enumerate(item):
            if index == 0 or start > done:  # pairs that follow each other directly share their origin
                origin = upcoming + start - done
                positions[:, done:start] = np.arange(upcoming, origin)
            done = start + slot.rows
            positions[0, start:done] = origin + slot.time
            positions[1:, start:done] = origin + np.indices(slot.grid).reshape(2, -1)
            upcoming = origin + max(slot.time + 1, *slot.grid)
    positions[:, done:] = upcoming + np.arange(length - done)
    return positions
