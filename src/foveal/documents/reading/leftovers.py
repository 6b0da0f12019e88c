"""Labels the lines that the model passed over, and corrects labels that the page itself contradicts."""

import re
from itertools import pairwise

from foveal.documents.reading.blocks import (
    BULLET,
    Block,
    count_words,
    ends_sentence,
    marker_of,
    opens_with_mark,
)
from foveal.documents.reading.regions import CAPTION, Region, Sheet, is_formula
from foveal.documents.reading.table_finder import found_tables
from foveal.media.layer.words import Line
from foveal.parsers.elements import Kind
from foveal.utils.boxes import Box, around

_MARGIN = 0.085  # of the page


def leftover_regions(sheet: Sheet) -> list[Region]:
    """They hold every line that is still unread."""
    regions: list[Region] = []
    for box in [table.box for table in found_tables(sheet.unread, sheet.rules)]:
        regions += sheet.take("table", box)
    if numbers := _line_numbers(sheet):
        sheet.remove(numbers)
        regions.append(Region("page_footer", around(line.box for line in numbers), numbers))
    for block in list(sheet.unread):
        if (kind := _kind_of(block, sheet)) in ("formula", "code") and block in sheet.unread:
            regions += sheet.take(kind, block.box)
    for block in sheet.unread:
        kind = _kind_of(block, sheet)
        regions.append(Region("text" if kind in ("formula", "code") else kind, block.box, block.lines))
    return regions


def _line_numbers(sheet: Sheet) -> list[Line]:
    """A draft or a transcript counts its lines in the margin."""
    margin = min((line.box.left for line in sheet.lines if count_words(line) > 2), default=0)
    lines = [line for block in sheet.unread for line in block.lines if line.box.right < margin]
    numbers = sorted(
        (line for line in lines if re.fullmatch(r"\d{1,5}", line.text)), key=lambda line: line.baseline
    )
    steps = [int(below.text) - int(above.text) for above, below in pairwise(numbers)]
    return numbers if len(steps) > 7 and min(steps) > 0 else []


def with_whole_formulas(regions: list[Region], sheet: Sheet) -> list[Region]:
    """The model may take the pieces of a wide formula for text."""
    pieces = [
        region
        for region in regions
        if region.kind in ("text", "formula") and region.lines and all(map(is_formula, region.lines))
    ]
    absorbed: set[Region] = set()
    for formula in (region for region in regions if region.kind == "formula" and region not in absorbed):
        for piece in sorted(pieces, key=lambda each: -formula.box.shared_width(each.box)):
            is_level = formula.box.shared_height(piece.box) > min(formula.box.height, piece.box.height) / 2
            is_near = is_level and formula.box.shared_width(piece.box) > -sheet.size
            if is_near and piece is not formula and piece not in absorbed:
                formula.lines, formula.box = formula.lines + piece.lines, around((formula.box, piece.box))
                absorbed.add(piece)
    return [region for region in regions if region not in absorbed]


def correct_kinds(regions: list[Region], sheet: Sheet) -> None:
    for region in regions:
        region.kind = _corrected(region, sheet)
    # What is set like one of the page's headings is a heading too.
    styles = {region.lines[0].style for region in regions if region.kind == "heading" and region.lines}
    for region in regions:
        is_plain = region.kind == "text" and bool(region.lines)
        if is_plain and region.lines[0].style in styles and _is_heading(Block(region.lines), sheet):
            region.kind = "heading"


def _corrected(region: Region, sheet: Sheet) -> Kind:
    if not region.lines or region.kind in ("table", "picture", "code", "formula"):
        return region.kind
    first, block = region.lines[0], Block(region.lines)
    marker = marker_of(first)
    if marker in ("☐", "☒") and not re.search("[☐☒]", first.text[1:]):
        return "checkbox"
    if region.kind in ("page_header", "page_footer"):
        return region.kind if block.length < 250 or not region.tag else "text"
    if region.kind in ("caption", "footnote"):
        return region.kind
    if region.kind in ("title", "heading") and _may_be_heading(block, sheet):
        return region.kind
    if BULLET.fullmatch(marker) or (marker and not _is_heading(block, sheet)):
        return "list_item"
    guess = _kind_of(block, sheet)
    if guess == "heading":
        return guess if first.size > 1.15 * sheet.size else "text"
    if guess in ("page_header", "page_footer", "footnote"):
        return guess
    # The bullets of a list may be drawings that were not found.
    return "list_item" if region.kind == "list_item" and not first.text[0].islower() else "text"


def _may_be_heading(block: Block, sheet: Sheet) -> bool:
    """Lines in the body's own type are a heading only if they are few words, and no part of a sentence."""
    first, last = block.lines[0], block.lines[-1]
    if first.style not in sheet.prose_styles or first.text.isupper():
        return block.length < 250
    return (
        len(block.lines) == 1
        and block.length < 60
        and not first.text[0].islower()
        and last.text[-1] not in ".,;"
    )


def _kind_of(block: Block, sheet: Sheet) -> Kind:
    first, box = block.lines[0], block.box
    if len(block.lines) < 3 and block.length < 150 and first.size < 1.15 * sheet.size:
        if box.bottom < _MARGIN * sheet.height and _is_outermost(box, sheet):
            return "page_header"
        is_beside = box.right < _MARGIN * sheet.width or box.left > (1 - _MARGIN) * sheet.width
        if (box.top > (1 - _MARGIN) * sheet.height and _is_outermost(box, sheet)) or (
            is_beside and not first.is_upright
        ):
            return "page_footer"
    if CAPTION.match(first.text) and re.match(r"(?i)tab|fig|list", first.text):
        return "caption"
    if all(map(is_formula, block.lines)) and any(
        word.font.is_math and word.text != "•" for word in first.words
    ):
        return "formula"
    if len(block.lines) > 1 and _is_fixed(block.lines) and not _is_fixed(sheet.lines):
        return "code"
    if _is_heading(block, sheet):
        return "heading"
    largest = max([sheet.size, *(size for _, size in sheet.prose_styles)])
    is_low = box.top > 0.4 * sheet.height and first.size < 0.92 * largest
    return "footnote" if is_low and opens_with_mark(first) else "text"


def _is_outermost(box: Box, sheet: Sheet) -> bool:
    """A header stands clear of the body."""
    near = box._replace(left=0, right=sheet.width).grown(0, 0.8 * sheet.size)
    inner = (line.box for line in sheet.lines if line.is_upright and line.box.shared_height(box) <= 0)
    is_top = box.y < sheet.height / 2
    return not any(each.shared_height(near) > 0 and (each.y > box.y) == is_top for each in inner)


def _is_heading(block: Block, sheet: Sheet) -> bool:
    first, last = block.lines[0], block.lines[-1]
    is_bold = all(word.font.is_bold for line in block.lines for word in line.words)
    is_set_off = first.size > 1.15 * sheet.size or (is_bold and first.size > 0.95 * sheet.size)
    is_short = len(block.lines) < 4 and block.length < 150 and count_words(first) > 0
    return is_set_off and is_short and first.is_upright and not (ends_sentence(last) and last.text[-1] != "?")


def _is_fixed(lines: list[Line]) -> bool:
    return sum(line.main_word.font.is_fixed for line in lines) > 0.8 * len(lines)
