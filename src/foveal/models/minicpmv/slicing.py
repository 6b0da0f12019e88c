"""How a picture is cut up. Sizes are (width, height); each rounding is the one that training saw."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from foveal.core.units import Pixels
from foveal.errors import MediaError
from foveal.prompt.processor import WHOLE, Box, Slot

Size: TypeAlias = tuple[int, int]
_MAX_PATCHES = 16_384


@dataclass(frozen=True)
class Slicing:
    overview: Size
    grid: Size | None = None  # columns and rows; None where the overview stands alone
    cell: Size | None = None

    @property
    def canvas(self) -> Size:
        """The size of all slices together."""
        if self.grid and self.cell:
            return self.cell[0] * self.grid[0], self.cell[1] * self.grid[1]
        return self.overview

    def pieces(self, slot: Callable[[Size, Box], Slot]) -> list[str | Slot]:
        """What stands for the picture in a prompt."""
        pieces: list[str | Slot] = ["<image>", slot(self.overview, WHOLE), "</image>"]
        if self.grid and self.cell:
            columns, rows = self.grid
            for row in range(rows):
                pieces += ["\n"] if row else []
                for column in range(columns):
                    box = (column / columns, row / rows, (column + 1) / columns, (row + 1) / rows)
                    pieces += ["<slice>", slot(self.cell, box), "</slice>"]
        return pieces

    def cut(self, pixels: Pixels, resized: Callable[[Pixels, Size], Pixels]) -> Iterator[Pixels]:
        yield resized(pixels, self.overview)[None]
        if self.cell:
            canvas, (width, height) = resized(pixels, self.canvas), self.cell
            for top in range(0, canvas.shape[0], height):
                for left in range(0, canvas.shape[1], width):
                    yield canvas[None, top : top + height, left : left + width]

    def check_size(self, width: int, height: int, patch: int) -> None:
        """A slice has a least thickness, so a hairline's has no natural bound, and attention is quadratic."""
        if self.overview[0] * self.overview[1] // patch**2 > _MAX_PATCHES:
            raise MediaError(f"at {width}x{height} it is too thin for this model")


@dataclass(frozen=True)
class Slicer:
    scale: int  # a slice has about the area of a square with this side
    patch: int  # sides are multiples of this
    prefers_rows: bool = False  # among grids that fit equally well

    def slice(self, width: int, height: int, max_slices: int) -> Slicing:
        overview = self._fitted(width, height)
        ideal = min(math.ceil(width * height / self.scale**2), max_slices)
        if ideal <= 1:
            return Slicing(overview)
        counts = range(max(2, ideal - 1), min(ideal + 1, max_slices) + 1)
        grids = [(n, count // n) for count in counts for n in range(1, count + 1) if count % n == 0]

        def misfit(grid: Size) -> tuple[float, int]:
            return abs(math.log(width / height) - math.log(grid[0] / grid[1])), -grid[1] * self.prefers_rows

        columns, rows = min(grids, key=misfit)  # of equals, the fewest slices, and then the fewest columns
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
