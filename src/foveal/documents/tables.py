"""A table's grid, and which of its rows are its header."""

import re
from collections.abc import Sequence
from dataclasses import replace

from foveal.parsers.elements import Cell

_NUMBER = re.compile(r"[\W_]*\d[\d\W]*")
_YEAR = re.compile(r"(?:19|20)\d\d(?:\W\d{2,4})?\W?")
_MOST_PADDING = 16  # times the places that cells cover
_MOST_REPEATED = 2000  # characters of one merged cell, over all its places


def size_of(cells: Sequence[Cell]) -> tuple[int, int]:
    """Its rows and columns."""
    rows = max((cell.row + cell.row_span for cell in cells), default=0)
    return rows, max((cell.column + cell.column_span for cell in cells), default=0)


def grid_of(cells: Sequence[Cell]) -> list[list[Cell | None]]:
    """A merged cell stands in each of its places. Rows after the first stay short if `is_sparse`."""
    height, width = size_of(cells)
    padded = 0 if is_sparse(cells) else width
    grid: list[list[Cell | None]] = [[None] * (padded if row else width) for row in range(height)]
    for cell in cells:
        end = cell.column + cell.column_span
        for row in grid[cell.row : cell.row + cell.row_span]:
            row += [None] * (end - len(row))
            row[cell.column : end] = [cell] * cell.column_span
    for cell in cells:  # Where cells overlap, each still has its first place.
        grid[cell.row][cell.column] = cell
    return grid


def is_sparse(cells: Sequence[Cell]) -> bool:
    """Whether a full grid would be far larger than the cells, as with one long row above many short ones."""
    height, width = size_of(cells)
    return height * width > _MOST_PADDING * sum(cell.row_span * cell.column_span for cell in cells)


def is_repeatable(cell: Cell) -> bool:
    """Whether its text may be written in each of its places."""
    return (cell.row_span * cell.column_span - 1) * len(cell.text) <= _MOST_REPEATED


def header_height(cells: Sequence[Cell]) -> int:
    marked = {cell.row for cell in cells if cell.is_header}
    return next(row for row in range(len(marked) + 1) if row not in marked)


def with_header(cells: list[Cell]) -> list[Cell]:
    """A model often marks no header. The first row is then one only if it differs from those below."""
    first = [cell for cell in cells if cell.row == 0]
    below = [cell for cell in cells if cell.row and cell.text]
    if header_height(cells) or not below:
        return cells
    is_set_off = is_bold(first) and not is_bold(below)
    has_corner = len(first) > 2 and not first[0].text and all(cell.text for cell in first[1:])
    is_over_numbers = any(is_number(cell) for cell in below) and not any(map(is_number, first))
    is_pair = len(first) == 2 and not all(is_number(cell) for cell in below if cell.column)
    if is_set_off or has_corner or (is_over_numbers and not is_pair):
        return [replace(cell, is_header=True) if cell.row == 0 else cell for cell in cells]
    return cells


def is_bold(cells: Sequence[Cell]) -> bool:
    spans = [span for cell in cells for span in cell.spans if span.text.strip()]
    return bool(spans) and all(span.is_bold for span in spans)


def is_number(cell: Cell) -> bool:
    """A year is not, since it often heads a column."""
    return bool(_NUMBER.fullmatch(cell.text)) and not _YEAR.fullmatch(cell.text)
