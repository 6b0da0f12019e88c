"""Finds the lines, and the edges of shading, that are drawn between words."""

import numpy as np

from foveal.media.layer.words import Grey
from foveal.utils.boxes import Box

_LEAST_STEP = 7  # Of 255. The stripes of a table are as faint as this.
_LEAST_SHARE = 0.45  # A dotted line has this much ink.


class Rules:
    def __init__(self, background: Grey) -> None:
        self._shades = background

    def across(self, box: Box) -> bool:
        """Whether one runs from its left to its right."""
        return _edge(self._part(box)) is not None

    def down(self, box: Box) -> bool:
        """Whether one runs from its top to its bottom."""
        return _edge(self._part(box).T) is not None

    def long_ones(self) -> list[Box]:
        """The dark, thin lines that cross most of the page."""
        is_dark = self._shades[:, ::8] < 160
        is_long = is_dark.mean(axis=1) > 0.6
        edges = np.flatnonzero(np.diff(is_long, prepend=False, append=False))
        boxes = []
        for top, bottom in zip(edges[0::2], edges[1::2], strict=True):
            columns = 8 * np.flatnonzero(is_dark[top])
            if bottom - top < 12:
                boxes.append(Box(*map(float, (columns[0], top, columns[-1], bottom))))
        return boxes

    def has_blob(self, box: Box) -> bool:
        """Whether it holds a small shape, clear of its edges, such as a bullet that is drawn."""
        shades = self._part(box).astype(np.int16)
        if min(shades.shape) < 5:
            return False
        is_ink = abs(shades - shades[0, 0]) > 60
        rows, columns = np.flatnonzero(is_ink.any(axis=1)), np.flatnonzero(is_ink.any(axis=0))
        if len(rows) < 4 or is_ink[[0, -1]].any() or is_ink[:, [0, -1]].any():
            return False
        return bool(0.6 < (np.ptp(columns) + 1) / (np.ptp(rows) + 1) < 1.6)

    def _part(self, box: Box) -> Grey:
        return self._shades[box.slices]


def _edge(shades: Grey) -> int | None:
    if len(shades) < 3 or not shades.size:
        return None
    is_step = abs(shades[2:].astype(np.int16) - shades[:-2]) >= _LEAST_STEP
    shares = is_step.mean(axis=1)
    return int(shares.argmax()) if shares.max() > _LEAST_SHARE else None
