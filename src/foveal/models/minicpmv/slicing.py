"""How a picture is cut up. Sizes are (width, height); each rounding is the one that training saw."""

import math
from dataclasses import dataclass
from typing import TypeAlias

Size: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Slicing:
    overview: Size
    grid: Size | None = None  # columns and rows; None where the overview stands alone
    cell: Size | None = None


@dataclass(frozen=True)
class Slicer:
    scale: int  # a slice has about the area of a square with this side
    patch: int

    def slice(self, width: int, height: int, max_slices: int) -> Slicing:
        overview = self._fitted(width, height)
        ideal = min(math.ceil(width * height / self.scale**2), max_slices)
        if ideal <= 1:
            return Slicing(overview)
        counts = range(max(2, ideal - 1), min(ideal + 1, max_slices) + 1)
        grids = [(n, count // n) for count in counts for n in range(1, count + 1) if count % n == 0]
        # Of equals, `min` keeps the first: the fewest slices, then the fewest columns.
        columns, rows = min(grids, key=lambda g: abs(math.log(width / height) - math.log(g[0] / g[1])))
        cell = self._fitted(_steps(width, columns), _steps(height, rows))
        return Slicing(overview, (columns, rows), cell)

    def _fitted(self, width: int, height: int) -> Size:
        """The same shape at a slice's area, upward too, in whole patches."""
        aspect = width / height
        height = int(self.scale / math.sqrt(aspect))
        width = int(height * aspect)
        return _steps(width, self.patch) * self.patch, _steps(height, self.patch) * self.patch


def _steps(length: int, step: int) -> int:
    return max(1, round(length / step))
