"""Looks at a page's pixels alone: whether it is blank, where its ink is, and which way up it stands."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from foveal.media.layer.words import Grey, Turn
from foveal.media.pixels import Pixels
from foveal.utils.boxes import Box

Mask = NDArray[np.bool_]
_SIDE = 1100  # Pages are looked at with about this many pixels on their longer side.
_CELL = 8  # in those pixels, which is about the height of a small letter
_CONTRAST = 48  # Of 255. Noise, and print that shows through from the back, are fainter.
_RULE = 40  # No letter has a straight stroke of this many of those pixels.


def grey_of(pixels: Pixels) -> Grey:
    return np.asarray(PIL.Image.fromarray(pixels).convert("L"))


class Ink:
    """Boxes are in the pixels of the picture that it is given."""

    def __init__(self, shades: Grey) -> None:
        self._factor = max(1, round(max(shades.shape) / _SIDE))
        small = np.asarray(PIL.Image.fromarray(shades).reduce(self._factor))
        rows, columns = (-side % _CELL for side in small.shape)
        self._shades = np.pad(small, ((0, rows), (0, columns)), "edge")
        # Ink differs from the paper around it, which may be shaded or dark.
        cells = _cells(self._shades, 4 * _CELL)
        paper = np.median(cells[..., ::7], axis=-1).astype(np.int16)
        paper = paper.repeat(4 * _CELL, 0).repeat(4 * _CELL, 1)[: len(self._shades), : self._shades.shape[1]]
        self._ink = abs(self._shades - paper) > _CONTRAST

    @cached_property
    def _marks(self) -> Mask:
        """The cells that hold more than a rule, the edge of some shading, or a speck."""
        shades = self._shades.astype(np.int16)
        across = abs(shades - np.roll(shades, 2, 1)) > _CONTRAST
        down = abs(shades - np.roll(shades, 2, 0)) > _CONTRAST
        across[:, :2] = down[:2] = False
        across, down = across & ~_in_long_run(across), down & ~_in_long_run(down.T).T
        marks: Mask = (_cells(across, _CELL).sum(axis=-1) >= 5) & (_cells(down, _CELL).sum(axis=-1) >= 3)
        return marks

    @property
    def is_blank(self) -> bool:
        """A scan's edges, with their shadows and punched holes, do not count."""
        rows, columns = (side // 30 for side in self._ink.shape)
        inner = self._ink[rows : len(self._ink) - rows, columns : self._ink.shape[1] - columns]
        spread = np.ptp(np.percentile(self._shades[::4, ::4], (2, 98)))
        is_marked = (_cells(inner, 2 * _CELL).sum(axis=-1) >= 14).any()
        return not is_marked and spread < _CONTRAST and self._marks.sum() < 8

    def count(self, box: Box) -> int:
        """Of the cells with marks in it. A word has about four."""
        return int(self._marks[self._in_cells(box).slices].sum())

    def regions(self, leaving_out: Iterable[Box] = (), gap: int = 3) -> list[Box]:
        """Where the marks are. Marks that are under `gap` cells apart lie in one region."""
        marks = self._marks.copy()
        for box in leaving_out:
            marks[self._in_cells(box).grown(1, 1).slices] = False
        step = self._factor * _CELL
        return [box.scaled(step, step) for box in _islands(marks, gap)]

    def is_print(self, box: Box) -> bool:
        """Whether it looks like lines of text, and not like a photo or a drawing."""
        small = box.scaled(1 / self._factor, 1 / self._factor)
        shades, ink = self._shades[small.slices], self._ink[small.slices]
        if not shades.size:
            return False
        is_paper = abs(shades - np.median(shades)) < _CONTRAST / 2
        rows = ink.mean(axis=1)
        has_lines = small.height < 4 * _CELL or (rows < 0.35 * rows.mean()).mean() > 0.12
        return bool(
            is_paper.mean() > 0.5 and has_lines and self._marks[self._in_cells(box).slices].mean() > 0.2
        )

    def likely_turns(self) -> list[Turn]:
        """The turn that makes the page upright, as far as its lines of text tell, and the next best."""
        upright, sideways = _lines(self._ink), _lines(np.rot90(self._ink))
        is_sideways = len(sideways) > 2 * len(upright) + 1
        lines = sideways if is_sideways else upright
        turns: list[Turn] = [90, 270] if is_sideways else [0, 180]
        # Latin and Cyrillic letters rise above their line more often than they hang below it.
        rising, hanging = sum(each > 0 for each in lines), sum(each < 0 for each in lines)
        is_inverted = hanging > rising if is_sideways else hanging > 2 * rising + 2
        return turns[::-1] if is_inverted else turns

    def _in_cells(self, box: Box) -> Box:
        return box.scaled(1 / (self._factor * _CELL), 1 / (self._factor * _CELL))


def _cells(values: np.ndarray, side: int) -> np.ndarray:
    """[rows, columns, side * side]"""
    values = np.pad(values, [(0, -length % side) for length in values.shape], "edge")
    rows, columns = (length // side for length in values.shape)
    return values.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(rows, columns, -1)


def _in_long_run(marks: Mask) -> Mask:
    """Those that are part of a long, straight run down the page."""
    sums = np.pad(marks.cumsum(axis=0, dtype=np.int16), ((1, 0), (0, 0)))
    starts = np.pad(sums[_RULE:] - sums[:-_RULE] == _RULE, ((_RULE, _RULE), (0, 0))).cumsum(0, dtype=np.int16)
    result: Mask = (starts[_RULE:] - starts[:-_RULE])[: len(marks)] > 0
    return result


def _runs(marks: Mask, gap: int = 1) -> list[tuple[int, int]]:
    places = np.flatnonzero(marks)
    groups = np.split(places, np.flatnonzero(np.diff(places) > gap) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def _islands(marks: Mask, gap: int) -> Iterator[Box]:
    pending = [(0, 0, marks.shape[1], len(marks))]
    while pending:
        left, top, right, bottom = pending.pop()
        part = marks[top:bottom, left:right]
        rows, columns = _runs(part.sum(axis=1) > 0, gap), _runs(part.sum(axis=0) > 0, gap)
        if len(rows) > 1:
            pending += [(left, top + start, right, top + end) for start, end in reversed(rows)]
        elif len(columns) > 1:
            pending += [(left + start, top, left + end, bottom) for start, end in reversed(columns)]
        elif rows:
            yield Box(left + columns[0][0], top + rows[0][0], left + columns[0][1], top + rows[0][1])


def _lines(ink: Mask) -> list[float]:
    """For each stretch of a line of text, how much more ink stands above its small letters than below.

    The page is taken in narrow strips, within which a skewed line is still level.
    """
    found = []
    width = 12 * _CELL
    for left in range(0, ink.shape[1], width):
        strip = ink[:, left : left + width]
        rows = strip.sum(axis=1)
        for top, bottom in _runs(rows > 1):
            line = strip[top:bottom]
            if 6 <= bottom - top <= 6 * _CELL and line.any(axis=0).mean() > 0.55:
                strokes = np.diff(line, axis=1).sum(axis=1)
                if strokes.max() >= 8:
                    body = np.flatnonzero(strokes >= 0.55 * strokes.max())
                    found.append(float(line[: body[0]].sum() - line[body[-1] + 1 :].sum()))
    return found
