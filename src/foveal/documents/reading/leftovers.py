"""Labels the lines that the model passed over, and corrects labels that the page itself contradicts."""

import re

from foveal.documents.reading.blocks import BULLET, Block, count_words, ends_sentence, marker_of
from foveal.documents.reading.regions import CAPTION, Region, Sheet, is_formula
from foveal.documents.reading.table_finder import found_tables
from foveal.media.layer.words import Line
from foveal.parsers.elements import Kind
from foveal.utils.boxes import Box

_MARGIN = 0.085  # of the page


def leftover_regions(sheet: Sheet) -> list[Region]:
    """Afterwards no line is unread."""
    regions: list[Region] = []
    for box in [table.box for table in found_tables(sheet.unread, sheet.rules)]:
        regions += sheet.take("table", box)
    while sheet.unread:
        block = sheet.unread[0]
        kind = _kind_of(block, sheet)
        taken = sheet.take(kind, block.box) if kind in ("formula", "code") else []
        if not any(region.lines for region in taken):
            sheet.remove(block.lines)
            taken = [Region("text" if kind in ("formula", "code") else kind, block.box, block.lines)]
        regions += taken
    return regions


def corrected(region: Region, sheet: Sheet) -> Kind:
    if not region.lines or region.kind in ("table", "picture", "code", "formula"):
        return region.kind
    first, block = region.lines[0], Block(region.lines)
    marker = marker_of(first)
    if marker in ("☐", "☒") and not re.search("[☐☒]", first.text[1:]):
        return "checkbox"
    is_margin = region.kind in ("page_header", "page_footer")
    is_heading = region.kind in ("title", "heading")
    if (is_margin or is_heading) and block.length > 250:
        return "text"
    if region.kind == "checkbox":
        return "text"
    if region.kind in ("text", "list_item"):
        if BULLET.fullmatch(marker) or (marker and not _is_heading(block, sheet)):
            return "list_item"
        guess = _kind_of(block, sheet)
        is_sure = guess == "heading" and first.size > 1.15 * sheet.size
        return guess if is_sure or guess in ("page_header", "page_footer") else "text"
    return region.kind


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
    is_low = box.top > 0.7 * sheet.height and first.size < 0.92 * sheet.size
    return "footnote" if is_low and re.match(r"[\d*†‡]{1,3} ?\D", first.text) else "text"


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
