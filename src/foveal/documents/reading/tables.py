"""Builds a table's grid from the page's own words, rules and spacing, so that its cells line up."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from foveal.documents.reading.columns import columns_of, phrases_of, separators_of, with_currencies
from foveal.documents.reading.rules import Rules
from foveal.documents.reading.spans import rows_of
from foveal.media.layer.words import Line
from foveal.parsers.elements import Cell, Span
from foveal.utils.boxes import Box, around

_FIGURE = re.compile(r"[-+(<>~≈$€£¥\s\u2212]*(?:\d[-\d\s.,:/±\u2013]*[%)kKMB*†€]*|[-\u2013\u2014])")
_TIGHT = 1.55  # The lines of one cell are at most this many times their size apart.
_MOST_HEADER_ROWS = 3


def is_figure(line: Line) -> bool:
    return bool(_FIGURE.fullmatch(line.text))


@dataclass(eq=False)
class _Entry:
    """A cell, while the grid is worked out."""

    lines: list[Line]
    columns: range
    rows: range

    @property
    def box(self) -> Box:
        return around(line.box for line in self.lines)


@dataclass
class Table:
    cells: list[Cell] = field(default_factory=list)
    is_doubtful: bool = False
    """Whether its rows or its merged cells rest on a guess, where the page draws no rule."""


def table_of(lines: Sequence[Line], rules: Rules, spans: Callable[[Sequence[Line]], list[Span]]) -> Table:
    """It has no cells unless the lines stand in at least two rows and two columns."""
    rows = [with_currencies(row) for row in rows_of(list(phrases_of(lines, rules)))]
    separators = separators_of(rows, rules) if len(rows) > 1 else []
    if not separators:
        return Table()
    grid = _Grid(rows, separators, rules)
    is_mirrored = sum(line.is_right_to_left for line in lines) > len(lines) / 3
    cells = [
        Cell(
            entry.rows[0],
            len(separators) - entry.columns[-1] if is_mirrored else entry.columns[0],
            spans(entry.lines),
            len(entry.rows),
            len(entry.columns),
            is_header=entry.rows[0] < grid.header_rows,
        )
        for row in grid.rows
        for entry in row
    ]
    return Table(sorted(cells, key=lambda cell: (cell.row, cell.column)), grid.is_doubtful)


class _Grid:
    def __init__(self, lines: list[list[Line]], separators: list[float], rules: Rules) -> None:
        self._rules, self._separators = rules, separators
        self._box = around(line.box for row in lines for line in row)
        self._edges = [self._box.left, *separators, self._box.right]
        self._size = median(line.size for row in lines for line in row)
        self.is_doubtful = False
        self.rows: list[list[_Entry]] = []
        self._fill_rows(lines)
        self._extents = [self._extent(column) for column in range(len(self._edges) - 1)]
        self._owners = {(row, c): e for row, each in enumerate(self.rows) for e in each for c in e.columns}
        self._middles = [median(entry.box.y for entry in row) for row in self.rows]
        self._merge_across_rules()
        self.header_rows = self._count_header_rows()
        self._merge_headings()
        self._merge_down()

    def _fill_rows(self, lines: list[list[Line]]) -> None:
        pitches = [below[0].baseline - above[0].baseline for above, below in pairwise(lines)]
        # A cell that is centred beside two rows stands between them, which says nothing of their pitch.
        stacked = (
            pitch
            for pitch, (above, below) in zip(pitches, pairwise(lines), strict=True)
            if any(upper.box.shared_width(lower.box) > 0 for upper in above for lower in below)
        )
        tight = min(stacked, default=0)
        are_wide = [pitch > 1.18 * tight for pitch in pitches]
        are_ruled = [self._is_ruled(above[0].baseline, below[0].box.top) for above, below in pairwise(lines)]
        # The gap under the header tells nothing of how the body's rows are parted.
        marks = sum(map(max, are_wide[1:], are_ruled[1:]))
        are_marked = marks >= max(1 + (len(lines) > 6), len(pitches) / 5)
        for row, pitch, is_wide in zip(lines, [0, *pitches], [True, *are_wide], strict=True):
            is_tight = pitch < _TIGHT * self._size and not is_wide
            if not self.rows or not self._goes_on(row, pitch, is_tight, are_marked):
                self.rows.append([])
            for line in row:
                self._add(line)

    def _goes_on(self, lines: list[Line], pitch: float, is_tight: bool, are_marked: bool) -> bool:
        """Whether these lines belong to the last row."""
        row = self.rows[-1]
        first = min(entry.lines[0].baseline for entry in row)
        pairs = [(self._entry_over(line), line) for line in lines]
        for above, line in pairs:
            top = above.lines[-1].baseline + 0.3 * self._size if above else first
            if self._rules.across(line.box._replace(top=top, bottom=line.box.top).grown(self._size / 2, 0)):
                return False
            if above and is_figure(line) and is_figure(above.lines[-1]):
                return False
        stacked = [(above, line) for above, line in pairs if above]
        # A cell that is centred beside a taller one stands between the lines of that.
        if pitch < 0.9 * self._size:
            return all(line.baseline - e.lines[-1].baseline < _TIGHT * self._size for e, line in stacked)
        if not is_tight or any(
            len(e.columns) > len(columns_of(each, self._separators)) + 1 for e, each in stacked
        ):
            return False
        if sum(self._entry_over(line) is row[0] for line in lines) > 1:
            return False
        is_continued = all(line.text[0].islower() or line.text[0] == "(" for _, line in stacked)
        if any(is_figure(line) and not above for above, line in pairs):
            return bool(stacked) and is_continued
        if any(e.lines[-1].main_word.font.is_bold != line.main_word.font.is_bold for e, line in stacked):
            return False
        has_figures = any(is_figure(entry.lines[0]) for entry in row)
        is_header = len(self.rows) == 1 or (
            len(self.rows) == 2 and not has_figures and len(self.rows[0]) < len(row)
        )
        starts_section = has_figures and len(lines) == 1 and lines[0].text.endswith(":")
        if are_marked or (is_header and self._is_ruled(lines[0].baseline, lines[0].baseline + pitch)):
            return not starts_section
        is_partial = len(lines) < len(row) and len(stacked) == len(lines)
        goes_on = (
            is_partial and (is_continued or pairs[0][0] is not row[0]) and not any(map(is_figure, lines))
        )
        self.is_doubtful |= is_partial and not is_continued and not any(map(is_figure, lines))
        return goes_on

    def _entry_over(self, line: Line) -> _Entry | None:
        columns = set(columns_of(line, self._separators))
        return next((entry for entry in self.rows[-1] if columns.intersection(entry.columns)), None)

    def _add(self, line: Line) -> None:
        columns, number = columns_of(line, self._separators), len(self.rows) - 1
        entry = _Entry([line], columns, range(number, number + 1))
        for other in [each for each in self.rows[-1] if set(columns).intersection(each.columns)]:
            self.is_doubtful |= is_figure(line) and is_figure(other.lines[-1])
            self.rows[-1].remove(other)
            entry.lines[:0] = other.lines
            entry.columns = _union(entry.columns, other.columns)
        self.rows[-1] = sorted([*self.rows[-1], entry], key=lambda each: each.columns[0])

    def _is_ruled(self, top: float, bottom: float) -> bool:
        return self._rules.across(self._box._replace(top=top + 0.3 * self._size, bottom=bottom))

    def _extent(self, column: int) -> Box:
        own = [e.box for row in self.rows for e in row if e.columns == range(column, column + 1)]
        return around(own or [self._box._replace(left=self._edges[column], right=self._edges[column + 1])])

    def _is_ruled_under(self, row: int, column: int) -> bool:
        top, bottom = self._middles[row : row + 2]
        return self._rules.across(self._extents[column]._replace(top=top + self._size / 2, bottom=bottom))

    def _is_ruled_after(self, row: int, column: int) -> bool:
        left, right = self._extents[column].right, self._extents[column + 1].left
        level = self._middles[row]
        return self._rules.down(
            Box(min(left, right) - 2, level - self._size / 2, max(left, right) + 2, level)
        )

    def _claim(self, entry: _Entry, rows: range, columns: range) -> bool:
        """Grows the entry over these places, if all are free."""
        rows, columns = _union(entry.rows, rows), _union(entry.columns, columns)
        places = [(row, column) for row in rows for column in columns]
        if is_free := all(self._owners.get(place, entry) is entry for place in places):
            entry.rows, entry.columns = rows, columns
            self._owners.update(dict.fromkeys(places, entry))
        return is_free

    def _merge_across_rules(self) -> None:
        """Where a rule between two columns leaves out a row, the cells there are one."""
        for column in range(len(self._separators)):
            are_ruled = [self._is_ruled_after(row, column) for row in range(len(self.rows))]
            for row in (row for row, is_ruled in enumerate(are_ruled) if any(are_ruled) and not is_ruled):
                last = column + 1
                while (row, last) not in self._owners and last < len(self._separators):
                    if self._is_ruled_after(row, last):
                        break
                    last += 1
                entry = self._owners.get((row, column)) or self._owners.get((row, last))
                if entry:
                    self._claim(entry, entry.rows, range(column, column + 2))

    def _count_header_rows(self) -> int:
        count, columns = len(self.rows), range(len(self._extents))
        are_ruled = [all(self._is_ruled_under(row, c) for c in columns) for row in range(count - 1)]
        are_bold = [all(e.lines[0].main_word.font.is_bold for e in row) for row in self.rows]
        has_figures = any(is_figure(entry.lines[0]) for entry in self.rows[0])
        is_set_off = (are_bold[0] and not all(are_bold)) or (any(are_ruled[:2]) and not all(are_ruled[:3]))
        if count < 2 or (has_figures and not is_set_off):
            return 0
        if not is_set_off and len(columns) == 2 and not are_ruled[0]:  # They are labels and their values.
            return 0
        rows = 1
        while rows < min(_MOST_HEADER_ROWS, count - 1):
            is_parent = any(len(entry.columns) > 1 for entry in self.rows[rows - 1])
            is_open = not are_ruled[rows - 1] and any(are_ruled[rows:_MOST_HEADER_ROWS])
            has_figures = sum(is_figure(entry.lines[0]) for entry in self.rows[rows]) > 1
            if not (is_parent or is_open) or (has_figures and not are_bold[rows] and not are_ruled[rows]):
                break
            rows += 1
        return rows

    def _merge_headings(self) -> None:
        """A heading over other headings spans the free columns over which it is centred."""
        for entry in (entry for row in self.rows[: max(0, self.header_rows - 1)] for entry in row):
            row = entry.rows[0]
            if not any((row + 1, column) in self._owners for column in entry.columns):
                continue
            first, last = entry.columns[0], entry.columns[-1]
            while first > 0 and self._is_open(row, first - 1, first - 1):
                first -= 1
            while last < len(self._separators) and self._is_open(row, last + 1, last):
                last += 1
            choices = [
                (abs((self._extents[start].left + self._extents[end].right) / 2 - entry.box.x), start, end)
                for start in range(first, entry.columns[0] + 1)
                for end in range(entry.columns[-1], last + 1)
            ]
            near = [each for each in choices if each[0] < min(choices)[0] + 0.8 * self._size]
            _, start, end = max(near, key=lambda each: each[2] - each[1])
            self._claim(entry, entry.rows, range(start, end + 1))

    def _is_open(self, row: int, column: int, separator: int) -> bool:
        """A heading may spread over a free place, unless a rule, or a break in its underline, ends it."""
        gap = Box(self._extents[separator].right, self._middles[row], self._extents[separator + 1].left, 0)
        is_underlined = any(self._is_ruled_under(row, each) for each in (separator, separator + 1))
        steps = int(max(1, gap.width / 4))
        is_broken = is_underlined and not all(
            self._rules.across(
                Box(x, gap.top + self._size / 2, x + 2, self._middles[row + 1] - self._size / 2)
            )
            for x in (gap.left + gap.width * step / steps for step in range(steps))
        )
        is_free = (row, column) not in self._owners and (row + 1, column) in self._owners
        return is_free and not is_broken and not self._is_ruled_after(row, separator)

    def _merge_down(self) -> None:
        """A cell that is alone between two rules of its column spans the rows between them."""
        count, columns = len(self.rows), range(len(self._extents))
        are_ruled = [[self._is_ruled_under(row, column) for column in columns] for row in range(count - 1)]
        for column in columns:
            ends = [row + 1 for row in range(count - 1) if are_ruled[row][column]]
            for start, end in pairwise(sorted({0, self.header_rows, *ends, count})):
                entries = {self._owners.get((row, column)) for row in range(start, end)}
                found = [entry for entry in entries if entry]
                if len(found) == 1 and end - start > 1:
                    middle = (self._middles[start] + self._middles[end - 1]) / 2
                    is_centred = abs(found[0].box.y - middle) < 0.4 * self._size and (
                        column < 2 or end - start == 2
                    )
                    is_boxed = all(any(each) for each in are_ruled[start : end - 1])
                    is_framed = self._is_ruled_after(start, min(column, len(self._separators) - 1))
                    if is_centred or (is_boxed and (is_framed or start >= self.header_rows)):
                        self._claim(found[0], range(start, end), found[0].columns)


def _union(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))
