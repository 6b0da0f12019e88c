"""Gives the cells of an HTML table their rows and columns."""

from collections.abc import Mapping

from foveal.parsers.elements import Cell, Span

_LONGEST_SPAN = 100
_MOST_MERGED = 8  # places that may be covered for each cell, beyond a first large one


class Table:
    """A table within a cell becomes that cell's text."""

    def __init__(self) -> None:
        self.cells: list[Cell] = []
        self.cell: Cell | None = None
        """The one that is open."""
        self.depth = 1
        self._row = self._column = 0
        self._ends: dict[int, int] = {}  # the first row that is free, by column
        self._spare_places = _LONGEST_SPAN**2

    def open(self, tag: str, attributes: Mapping[str, str]) -> None:
        self.depth += tag == "table"
        if self.depth > 1:
            if self.cell:
                self.cell.spans.append(Span(" "))
        elif tag in ("td", "th"):
            self._add(_span(attributes, "rowspan"), _span(attributes, "colspan"), is_header=tag == "th")
        else:
            self._end_row()

    def close(self, tag: str) -> None:
        if self.depth == 1 and tag in ("td", "th"):
            self.cell = None
        elif self.depth == 1:
            self._end_row()
        self.depth -= tag == "table"

    def finish(self) -> None:
        """No cell reaches below the last row. An empty header is how Markdown spells that there is none."""
        self._end_row()
        first = [cell for cell in self.cells if cell.row == 0]
        is_headless = all(cell.is_header and cell.row_span == 1 and not cell.text.strip() for cell in first)
        del self.cells[: len(first) * is_headless]
        for cell in self.cells:
            cell.row_span = min(cell.row_span, self._row - cell.row)
            cell.row -= is_headless

    def _add(self, rows: int, columns: int, *, is_header: bool) -> None:
        while self._ends.get(self._column, 0) > self._row:
            self._column += 1
        self._spare_places += _MOST_MERGED
        if rows * columns > self._spare_places:
            rows = columns = 1
        self._spare_places -= rows * columns
        self.cell = Cell(self._row, self._column, [], rows, columns, is_header)
        self.cells.append(self.cell)
        for column in range(self._column, self._column + columns):
            self._ends[column] = self._row + rows
        self._column += columns

    def _end_row(self) -> None:
        self._row += bool(self._column)
        self._column, self.cell = 0, None


def _span(attributes: Mapping[str, str], name: str) -> int:
    value = attributes.get(name, "").strip()
    return min(max(int(value[:9]), 1), _LONGEST_SPAN) if value.isdecimal() else 1
