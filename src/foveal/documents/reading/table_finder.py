"""Finds tables by their spacing alone: rows of short phrases that line up."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from foveal.documents.reading.blocks import Block
from foveal.documents.reading.columns import phrases_of
from foveal.documents.reading.rules import Rules
from foveal.documents.reading.spans import rows_of
from foveal.documents.reading.tables import is_figure
from foveal.media.layer.words import Line
from foveal.utils.boxes import Box, around

_FEWEST_ROWS = 3
_WIDEST_PITCH = 3.2  # times the size of the font


class Found(NamedTuple):
    box: Box
    is_sure: bool
    """Whether it has three columns and figures. Two columns may be two addresses, or a list of terms."""


def found_tables(blocks: Sequence[Block], rules: Rules) -> Iterator[Found]:
    lines = [line for block in blocks if not block.is_prose for line in block.lines if _may_be_cell(line)]
    runs: list[list[list[Line]]] = [[]]
    for row in rows_of(list(phrases_of(lines, rules))):
        is_far = runs[-1] and row[0].baseline - runs[-1][-1][0].baseline > _WIDEST_PITCH * row[0].size
        if is_far or sum(len(each) == 1 for each in runs[-1][-3:]) == 3:
            runs.append([])
        # A line alone may head a section of the table, or end one of its cells.
        if len(row) > 1 or runs[-1]:
            runs[-1].append(row)
    for rows in runs:
        run = [row for row in rows if len(row) > 1]
        aligned = [below for above, below in pairwise(run) if _line_up(above, below)]
        if len(aligned) >= _FEWEST_ROWS - 1:
            box = around(line.box for row in run for line in row)
            if prose := next(
                (block.box for block in blocks if block.is_prose and _crosses(box, block.box)), None
            ):
                # The rows reach across the page's columns, so each side is looked at alone.
                near = [block for block in blocks if box.shared_height(block.box) > 0]
                yield from found_tables([block for block in near if block.box.right < prose.left], rules)
                yield from found_tables([block for block in near if block.box.left > prose.right], rules)
            else:
                full = sum(len(row) > 2 and any(map(is_figure, row[1:])) for row in aligned)
                yield Found(box, full >= max(_FEWEST_ROWS - 1, len(run) / 2))


def _crosses(table: Box, prose: Box) -> bool:
    return (
        table.shared_width(prose) > prose.width / 2
        and table.shared_height(prose) > min(prose.height, table.height) / 2
    )


def _may_be_cell(line: Line) -> bool:
    return line.is_upright and not any(word.font.is_math and word.text.isalpha() for word in line.words)


def _line_up(above: list[Line], below: list[Line]) -> bool:
    pairs = sum(any(upper.box.shared_width(lower.box) > 0 for upper in above) for lower in below)
    return pairs >= max(2, 0.6 * max(len(above), len(below)))
