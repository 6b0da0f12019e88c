"""Finds the cells of a table that are not in their right row and column.

The answer's rows are paired in order with the converted rows, first by their labels and then by the other
cells that they share. Columns are paired likewise, by their headings. So an extra or a lost row harms no
other, while figures that slid beneath the wrong heading are all wrong.

A cell is right if exactly its words stand where its row and its column meet. A merged cell counts once. Its
words must stand in at least one of the places that it covers, and nothing else in any of them. Cells without
words do not count.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from benchmarks.documents.content import Cell

Words = tuple[str, ...]
Grid = dict[tuple[int, int], Words]
Split = Callable[[str], list[str]]

_LABEL_WEIGHT = 1000  # more than a row or a column has cells


def wrong_cells(answer: Sequence[Cell], tables: Sequence[Sequence[Cell]], split: Split) -> list[Cell]:
    """Against the converted table that fits best. All cells are wrong if there is none."""
    cells = [cell for cell in answer if split(cell.text)]
    return min((_wrong(cells, _grid(table, split), split) for table in tables), key=len, default=cells)


def repeated_words(answer: Sequence[Cell], tables: Sequence[Sequence[Cell]], split: Split) -> Counter[str]:
    """The words that were written again to fill the places of the answer's merged cells."""
    allowed, repeated = Counter[Words](), Counter[Words]()
    for cell in answer:
        allowed[tuple(split(cell.text))] += len(cell.slots) - 1
    for table in tables:
        grid = _grid(table, split)
        for cell in table:
            neighbours = grid.get((cell.row - 1, cell.column)), grid.get((cell.row, cell.column - 1))
            if (words := tuple(split(cell.text))) in neighbours:
                repeated[words] += 1
    return Counter(word for words in (allowed & repeated).elements() for word in words)


def _grid(cells: Sequence[Cell], split: Split) -> Grid:
    return {slot: words for cell in cells if (words := tuple(split(cell.text))) for slot in cell.slots}


def _wrong(cells: list[Cell], converted: Grid, split: Split) -> list[Cell]:
    answer = _grid(cells, split)
    rows, columns = (_paired(_lines(answer, axis), _lines(converted, axis)) for axis in (0, 1))

    def found(cell: Cell) -> set[Words]:
        places = [(rows.get(row, -1), columns.get(column, -1)) for row, column in cell.slots]
        return {converted[place] for place in places if place in converted}

    return [cell for cell in cells if found(cell) != {tuple(split(cell.text))}]


def _lines(grid: Grid, axis: int) -> dict[int, list[Words]]:
    """The rows or the columns that hold any words, in order."""
    lines = defaultdict(list)
    for slot in sorted(grid):
        lines[slot[axis]].append(grid[slot])
    return dict(sorted(lines.items()))


def _paired(answer: dict[int, list[Words]], converted: dict[int, list[Words]]) -> dict[int, int]:
    """The heaviest pairing that keeps the order. Each entry of `best` has a weight and its pairs."""
    best: list[tuple[int, list[tuple[int, int]]]] = [(0, [])] * (len(converted) + 1)
    for ours, line in answer.items():
        label = _label(line, answer)
        before, best = best, [(0, [])]
        for place, (theirs, other) in enumerate(converted.items()):
            weight, pairs = before[place]
            weight += (Counter(line) & Counter(other)).total() + _LABEL_WEIGHT * (label in other[:2])
            best.append(max(best[-1], before[place + 1], (weight, [*pairs, (ours, theirs)]), key=_weight))
    return dict(best[-1][1])


def _label(line: list[Words], lines: dict[int, list[Words]]) -> Words:
    """The first cell, or the second if the first is shared, as the heading of a group is."""
    is_shared = sum(other[0] == line[0] for other in lines.values()) > 1
    return line[:2][-1] if is_shared else line[0]


def _weight(entry: tuple[int, object]) -> int:
    return entry[0]
