"""Gives each line of a page to exactly one region, as the model names their kinds and rough boxes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from foveal.documents.reading.blocks import (
    Block,
    blocks_of,
    count_words,
    ends_sentence,
    has_leader,
    whole_lines,
)
from foveal.documents.reading.ink import Ink
from foveal.documents.reading.order import reading_order
from foveal.documents.reading.rules import Rules
from foveal.documents.reading.spans import rows_of
from foveal.documents.reading.table_finder import found_tables
from foveal.media.layer.words import Line, TextLayer
from foveal.parsers.elements import Kind
from foveal.utils.boxes import Box, around

CAPTION = re.compile(r"\w{3,10}\.? [A-Z]?[\dIVX][\d.\u2013-]*[.:]( |$)|(Table|Figure|Fig\.) [A-Z]?[\dIVX]")
_LEAST_MARKS = 4  # of ink, which is about a word


@dataclass(eq=False)
class Region:
    kind: Kind
    box: Box
    lines: list[Line] = field(default_factory=list)
    """A region without any is ink without words."""
    tag: str = ""
    """The model's name for it. It is empty if the model passed it over."""
    language: str = ""


class Sheet:
    """A page's lines, and those of them that no region has yet."""

    def __init__(self, layer: TextLayer) -> None:
        self.layer, self.rules, self.ink = layer, Rules(layer.background), Ink(layer.background)
        self.height, self.width = layer.background.shape
        self.lines = whole_lines(layer.lines, self.rules)
        sizes = sorted(line.size for line in self.lines for _ in range(len(line.text) // 4 + 1))
        self.size = sizes[len(sizes) * 3 // 5]
        """Of the body's text."""
        self.is_right_to_left = sum(line.is_right_to_left for line in self.lines) > len(self.lines) / 2
        self._centres = np.array([(line.box.x, line.box.y) for line in self.lines])
        self._long_rules = self.rules.long_ones()
        self.blocks = self.in_order(blocks_of(self.lines, self.rules))
        self.prose_styles = {
            block.lines[1].style for block in self.blocks if block.is_prose and block.length > 250
        }
        self._patches = [box for box in self.ink.regions() if self.ink.count(box) >= _LEAST_MARKS]
        self.tables = [table.box for table in found_tables(self.blocks, self.rules) if table.is_sure]
        """Those that the page shows so plainly that they are tables whatever the model calls them."""
        self.reset()

    def reset(self, regions: Iterable[Region] = ()) -> None:
        """All is unread again, but for what these regions hold."""
        self.unread, self.patches = list(self.blocks), list(self._patches)
        for region in regions:
            self._settle(region)

    def in_order(self, blocks: list[Block]) -> list[Block]:
        return [blocks[place] for place in self.order_of([block.box for block in blocks])]

    def order_of(self, boxes: list[Box]) -> list[int]:
        """A rule across the page ends the columns above it."""
        orders = np.array([line.order for line in self.lines])
        ranks = []
        for left, top, right, bottom in boxes:
            is_within = ((self._centres >= (left, top)) & (self._centres <= (right, bottom))).all(axis=1)
            ranks.append(float(orders[is_within].min()) if is_within.any() else None)
        order = reading_order(
            boxes + self._long_rules, self.size, is_right_to_left=self.is_right_to_left, ranks=ranks
        )
        return [place for place in order if place < len(boxes)]

    def take(self, kind: Kind, box: Box) -> list[Region]:
        """What the model's box stands for, which may be several paragraphs, or nothing."""
        if kind not in ("table", "picture", "code", "formula"):
            for table in self.tables:
                if table.holds_centre(box) and any(table.holds_centre(block.box) for block in self.unread):
                    kind, box = "table", table
        taker = {"table": self._table, "picture": self._picture, "code": self._code, "formula": self._formula}
        regions = (taker[kind](box) if kind in taker else []) or self._paragraphs(kind, box)
        regions = regions or self._wordless(kind, box)
        for region in regions:
            self._settle(region)
        return regions

    def _settle(self, region: Region) -> None:
        self.remove(region.lines)
        if region.kind in ("table", "picture", "code", "formula") or not region.lines:
            near = region.box.grown(self.size, self.size)
            self.patches = [each for each in self.patches if each.shared_area(near) < 0.7 * each.area]

    def remove(self, lines: Iterable[Line]) -> None:
        gone, kept = set(lines), []
        for block in self.unread:
            if gone.isdisjoint(block.lines):
                kept.append(block)
                continue
            parts: list[list[Line]] = [[]]
            for line in block.lines:
                if line in gone:
                    parts.append([])
                else:
                    parts[-1].append(line)
            kept += [Block(part) for part in parts if part]
        self.unread = kept

    def _within(self, box: Box) -> list[Line]:
        """The model's edges are rough, so a paragraph goes whole to the side that has most of it."""
        lines = []
        for block in self.unread:
            inside = [
                line for line in block.lines if box.grown(self.size, 0.3 * self.size).holds_centre(line.box)
            ]
            is_most = len(inside) > len(block.lines) / 2
            lines += inside if not block.is_prose else block.lines if is_most else []
        return lines

    def _paragraphs(self, kind: Kind, box: Box) -> list[Region]:
        def share(block: Block) -> float:
            across = box.shared_width(block.box) / max(1, min(box.width, block.box.width))
            return box.shared_height(block.box) / max(1, block.box.height) if across > 0.5 else -10

        blocks = [block for block in self.unread if share(block) > 0.5]
        if not blocks:
            near = box.grown(self.size, self.size / 2)
            best = max(self.unread, key=lambda block: near.shared_area(block.box), default=None)
            if not best or not near.shared_area(best.box) or self._holds_ink(box):
                return []
            blocks = [self._first_part(best, box)]
        kind = "text" if kind in ("table", "picture", "formula", "code") else kind
        regions: list[Region] = []
        for before, block in zip([None, *blocks], blocks, strict=False):
            is_one_heading = kind in ("title", "heading") and before and _are_one_heading(before, block)
            if before and (block.follows is before or is_one_heading):
                regions[-1].lines += block.lines
                regions[-1].box = around((regions[-1].box, block.box))
            else:
                regions.append(Region(kind, block.box, list(block.lines)))
        main = max(regions, key=lambda region: _overlap(region.box, box))
        for region in regions:
            if region is not main and kind not in ("footnote", "page_header", "page_footer"):
                region.kind = "text"
        return regions

    def _first_part(self, block: Block, box: Box) -> Block:
        """Nothing but the model's box may show where a paragraph ends, if its last line is full."""
        if abs(block.box.top - box.top) < self.size / 2:
            for count, line in enumerate(block.lines[:-1], 1):
                if abs(line.box.bottom - box.bottom) < self.size / 2 and ends_sentence(line):
                    return Block(block.lines[:count])
        return block

    def _holds_ink(self, box: Box) -> bool:
        return any(box.shared_area(patch) > 0.5 * min(box.area, patch.area) for patch in self.patches)

    def _wordless(self, kind: Kind, box: Box) -> list[Region]:
        """It takes whole patches of ink, since a rough edge would cut through their letters."""
        patches = [each for each in self.patches if box.shared_area(each) > 0.3 * min(box.area, each.area)]
        return [Region("text" if kind == "picture" else kind, around(patches))] if patches else []

    def _picture(self, box: Box) -> list[Region]:
        lines = [line for block in self.unread if not _is_text(block) for line in block.lines]
        lines = [line for line in lines if box.holds_centre(line.box)]
        shades = self.layer.background[box.slices]
        if not shades.size or shades.max() - shades.min() < 30 or not (lines or self._holds_ink(box)):
            return []
        patches = [each for each in self.patches if box.shared_area(each) > 0.7 * each.area]
        return [Region("picture", around([box, *patches, *(line.box for line in lines)]), lines)]

    def _code(self, box: Box) -> list[Region]:
        lines = [line for block in self.unread for line in block.lines if box.holds_centre(line.box)]
        if not lines:
            return []
        if sum(line.main_word.font.is_fixed for line in lines) > len(lines) / 2:
            lines = [line for line in lines if line.main_word.font.is_fixed or not count_words(line)]
            lines = self._grown(lines, lambda row: all(line.main_word.font.is_fixed for line in row), 2)
        elif any(block.is_prose and set(block.lines) <= set(lines) for block in self.unread):
            return []
        return [Region("code", _box_of(lines), lines)]

    def _formula(self, box: Box) -> list[Region]:
        near = box.grown(self.size, self.size / 2)
        lines = [line for block in self.unread for line in block.lines if near.holds_centre(line.box)]
        lines = [
            line
            for line in lines
            if is_formula(line) or (box.holds_centre(line.box) and count_words(line) < 5)
        ]
        if not lines:
            return []
        lines = self._grown(lines, lambda row: all(map(is_formula, row)), 0.3)
        return [Region("formula", _box_of(lines), lines)]

    def _table(self, box: Box) -> list[Region]:
        rows = rows_of(self._within(box))
        if not rows:
            return []
        width = _box_of([line for row in rows for line in row]).width
        # A caption or a note is one long line at the table's edge.
        for end in (0, -1):
            while rows and len(rows[end]) == 1 and _is_sentence(rows[end][0], width):
                if self._is_boxed(rows[end][0]):
                    break
                del rows[end]
        if not (lines := [line for row in rows for line in row]):
            return []
        lines = self._grown(lines, self._is_row, 1.8)
        return [Region("table", _box_of(lines), lines)]

    def _is_row(self, row: list[Line]) -> bool:
        has_cells = len(row) > 1 or has_leader(row[0]) or self._is_boxed(row[0]) or self._is_last_line(row[0])
        return has_cells and not any(CAPTION.match(line.text) for line in row)

    def _is_last_line(self, line: Line) -> bool:
        """It is the end of a cell, and stands on the table's closing rule."""
        left, top, right, bottom = line.box
        is_closed = self.rules.across(Box(left, line.baseline + 0.3 * line.size, right, bottom + line.size))
        return (
            is_closed
            and line.text[0].islower()
            and not self.rules.across(Box(left, top - line.size, right, top))
        )

    def _is_boxed(self, line: Line) -> bool:
        left, top, right, bottom = line.box
        reach = 1.2 * line.size
        return self.rules.down(Box(left - reach, top, left, bottom)) and (
            self.rules.across(Box(left, line.baseline + 0.3 * line.size, right, bottom + reach))
            and self.rules.across(Box(left, top - reach, right, top))
        )

    def _grown(self, lines: list[Line], belongs: Callable[[list[Line]], bool], reach: float) -> list[Line]:
        """With the rows beside, above and below that the model's box has cut off."""
        others = [line for block in self.unread if not block.is_prose for line in block.lines]
        others += [
            line
            for block in self.unread
            if block.is_prose
            for line in block.lines
            if line.main_word.font.is_fixed
        ]
        while True:
            box, taken = _box_of(lines), set(lines)
            near = [
                line
                for line in others
                if line not in taken
                and box.shared_height(line.box) > -reach * self.size
                and box.shared_width(line.box) > -2 * self.size
            ]
            rows = [row for row in rows_of(near) if box.top < row[0].box.y < box.bottom or belongs(row)]
            if not rows:
                return lines
            lines = lines + [line for row in rows for line in row]


def is_formula(line: Line) -> bool:
    words = count_words(line)
    return words == 0 or (words < 4 and sum(word.font.is_math for word in line.words) > 2 * words)


def _is_text(block: Block) -> bool:
    return (block.is_prose and block.length > 150) or bool(CAPTION.match(block.lines[0].text))


def _is_sentence(line: Line, width: float) -> bool:
    gaps = (
        after.box.left - before.box.right for before, after in zip(line.words, line.words[1:], strict=False)
    )
    is_long = line.box.width > 0.6 * width and count_words(line) > 6 and max(gaps) < line.size
    is_whole = ends_sentence(line) and count_words(line) > 4
    return bool(CAPTION.match(line.text)) or ((is_long or is_whole) and not has_leader(line))


def _are_one_heading(above: Block, below: Block) -> bool:
    upper, lower = above.lines[-1], below.lines[0]
    is_alike = upper.main_word.font == lower.main_word.font and abs(upper.size - lower.size) < 0.5
    return is_alike and 0 < lower.baseline - upper.baseline < 1.5 * lower.size


def _overlap(first: Box, second: Box) -> float:
    return first.shared_area(second) / (around((first, second)).area or 1)


def _box_of(lines: list[Line]) -> Box:
    return around(line.box for line in lines)
