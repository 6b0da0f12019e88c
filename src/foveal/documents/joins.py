"""Joins the paragraphs and tables that the end of a column or of a page divided."""

import re
from collections.abc import Sequence
from dataclasses import replace

from foveal.documents.blocks import MARGIN_KINDS, Block, Flow, Join
from foveal.documents.page import ReadPage
from foveal.documents.tables import header_height, is_bold, is_number, size_of
from foveal.parsers.elements import Box, Cell, Element, Span

_ASIDES = (*MARGIN_KINDS, "footnote")
_FLOATS = (*_ASIDES, "picture", "table", "caption")
_SENTENCE_END = re.compile(r"[.!?:;。\uff01\uff1f\uff1a؟।…][\"'\u2019”»)\]」]*(?:\[[\d, ]+\])?$")
_SENTENCE_WITHIN = re.compile(r"[.!?؟।] |[。\uff01\uff1f]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]")  # Thai, Lao, Chinese and Japanese
_DIVIDED = re.compile(r"(?<![\w-])([\w-]*\w)([-\u2010\xad])$")
_COMPOUND = re.compile(r"\b(\w+)-(?=(\w+))")
_PREFIXES = ("self", "well", "non", "cross", "half")  # keep their hyphen in English
_CONTINUED = re.compile(r"\bcont(?:inued|inuation|['\u2019]?d|\.)", re.IGNORECASE)
_PROSE = 80  # characters
_TAIL = 200  # characters that hold a paragraph's last word
# These are shares of the page.
_SLACK = 0.02
_SAME_WIDTH = 0.15
_LOWER_PART = 0.6


def joined(pages: Sequence[ReadPage]) -> Flow:
    texts = (element.text.casefold() for page in pages for element in page.elements)
    compounds = {pair for text in texts for pair in _COMPOUND.findall(text)}
    flow: list[Block | ReadPage] = []
    for page in pages:
        flow.append(page)
        for element in page.elements:
            if not (_joins_paragraph(flow, page, element, compounds) or _joins_table(flow, page, element)):
                copy = replace(element, spans=list(element.spans), cells=list(element.cells))
                flow.append(Block(copy, [(page, element)]))
    return flow


def _joins_paragraph(
    flow: list[Block | ReadPage], page: ReadPage, element: Element, compounds: set[tuple[str, str]]
) -> bool:
    if element.kind != "text" or not (found := _last_block(flow, page, _FLOATS)):
        return False
    place, block = found
    last_page, last = block.parts[-1]
    if last.kind not in ("text", "list_item") or not _reads_on(last, element):
        return False
    if last_page is page and not (last.box and element.box and _is_next_column(last.box, element.box)):
        return False
    _add_text(
        block.element.spans, element.spans, Join(page=None if last_page is page else page.number), compounds
    )
    _add_part(flow, place, block, page, element)
    return True


def _last_block(
    flow: list[Block | ReadPage], page: ReadPage, passed: tuple[str, ...]
) -> tuple[int, Block] | None:
    """The block that an element of this page might continue, with its place."""
    for place in reversed(range(len(flow))):
        block = flow[place]
        if isinstance(block, ReadPage):
            if block is not page:
                return None
        elif block.element.kind not in passed and not _says_continued(block.element):
            last_page = block.parts[-1][0]
            is_whole = not (last_page.is_incomplete or page.is_incomplete)
            is_next = last_page.number + 1 == page.number and is_whole
            return (place, block) if last_page is page or is_next else None
    return None


def _says_continued(element: Element) -> bool:
    is_label = element.kind == "caption" or (element.kind == "text" and element.text.startswith("("))
    return is_label and len(element.text) < _TAIL and bool(_CONTINUED.search(element.text))


def _add_part(
    flow: list[Block | ReadPage], place: int, block: Block, page: ReadPage, element: Element
) -> None:
    """If the page now starts within the block, what is left of the earlier page moves ahead of it."""
    last_page = block.parts[-1][0]
    block.parts.append((page, element))
    if block.element.source != element.source:
        block.element.source = "model"
    if last_page is page:
        return
    start = next(each for each in range(place, len(flow)) if flow[each] is page)
    del flow[start]
    if block.page is last_page:
        rest = flow[place + 1 : start]
        del flow[place + 1 : start]
        before = flow[place - 1]
        leads = ("caption", "heading") if element.kind == "table" else ("heading",)
        place -= isinstance(before, Block) and before.element.kind in leads
        flow[place:place] = rest


def _reads_on(last: Element, following: Element) -> bool:
    # A footnote's mark may follow the full stop.
    before = "".join(span.text for span in last.spans if span.script != "super").rstrip()
    after = following.text
    sizes = last.font_size or following.font_size or 1, following.font_size or last.font_size or 1
    if not before or _SENTENCE_END.search(before[-_TAIL:]) or max(sizes) > 1.1 * min(sizes):
        return False
    if after[0].islower():
        return before.count(" ") >= 2 or bool(_DIVIDED.search(before[-_TAIL:]))
    # A capital or a script without case tells nothing, so both parts must be prose.
    is_prose = len(before) >= (_PROSE // 2 if _UNSPACED.match(before[-1]) else _PROSE)
    is_open = before[-1] in ",-、\uff0c،" or bool(_SENTENCE_WITHIN.search(before))
    has_end = bool(_SENTENCE_WITHIN.search(f"{after} "))
    is_set_off = following.spans[0].is_bold and not last.spans[-1].is_bold
    return last.kind == "text" and is_prose and is_open and has_end and after[0].isalnum() and not is_set_off


def _is_next_column(last: Box, following: Box) -> bool:
    is_beside = following.left >= last.right - _SLACK or following.right <= last.left + _SLACK
    return is_beside and following.top < last.bottom - 2 * _SLACK


def _add_text(spans: list[Span], more: list[Span], join: Join, compounds: set[tuple[str, str]]) -> None:
    """The join comes after a divided word, so that a search finds the word."""
    last, first = spans[-1], more[0]
    divided = None if last.is_math or first.is_math else _DIVIDED.search(last.text[-_TAIL:])
    if divided:
        ending, space, rest = first.text.partition(" ")
        start = divided[1].casefold()
        pair = (start, re.split(r"\W", ending)[0].casefold())
        is_compound = pair in compounds or start in _PREFIXES or "-" in start
        if divided[2] == "\xad" or (start[-1].isalpha() and ending[:1].islower() and not is_compound):
            spans[-1] = replace(last, text=last.text[:-1])
        spans += [replace(first, text=ending + space), join]
        spans += [replace(first, text=rest)] if rest else []
        spans += more[1:]
    elif _UNSPACED.match(last.text[-1]) and _UNSPACED.match(first.text):
        spans += [join, *more]
    else:
        spans += [Span(" "), join, *more]


def _joins_table(flow: list[Block | ReadPage], page: ReadPage, element: Element) -> bool:
    if element.kind != "table" or not (found := _last_block(flow, page, _ASIDES)):
        return False
    place, block = found
    last_page, last = block.parts[-1]
    if last.kind != "table" or last_page is page or size_of(last.cells)[1] != size_of(element.cells)[1]:
        return False
    if last.box and element.box:
        widths = last.box.right - last.box.left, element.box.right - element.box.left
        if last.box.bottom < _LOWER_PART or abs(widths[0] - widths[1]) > _SAME_WIDTH:
            return False
    opening = block.parts[0][1].cells
    repeated = _repeated_rows(opening, element.cells)
    if not repeated and _has_own_header(element.cells, opening, last.cells):
        return False
    cells = block.element.cells
    height = max(cell.row + cell.row_span for cell in cells[-len(last.cells) :])
    more = [cell for cell in element.cells if cell.row >= repeated]
    if not more:
        return False
    if repeated and len(block.parts) == 1:
        cells[:] = [replace(cell, is_header=True) if cell.row < repeated else cell for cell in cells]
    cells += [replace(cell, row=cell.row - repeated + height, is_header=False) for cell in more]
    block.page_starts[height] = page.number
    _add_part(flow, place, block, page, element)
    return True


def _repeated_rows(opening: list[Cell], cells: list[Cell]) -> int:
    """How many rows of the header are printed again."""

    def rows(table: list[Cell], count: int) -> list[tuple[int, int, str]]:
        return [(cell.row, cell.column, "".join(cell.text.split())) for cell in table if cell.row < count]

    marked = max(header_height(opening), header_height(cells))
    # Two rows of data may be equal, so an unmarked row counts only if it has no numbers.
    most = marked or int(not any(is_number(cell) for cell in cells if cell.row == 0))
    most = max([most, *(cell.row + cell.row_span for cell in cells if cell.row < most)])
    for count in range(most, 0, -1):
        is_whole = all(cell.row + cell.row_span <= count for cell in cells if cell.row < count)
        if is_whole and rows(opening, count) == rows(cells, count):
            return count
    return 0


def _has_own_header(cells: list[Cell], opening: list[Cell], last: list[Cell]) -> bool:
    """The model takes the first row on a page for a header, whatever it holds."""
    first = [cell for cell in cells if cell.row == 0]
    if not header_height(cells):
        return False
    if is_bold(first):
        return True
    if is_bold([cell for cell in opening if cell.row == 0]):
        return False
    last_row = size_of(last)[0] - 1
    numbered = {cell.column for cell in last if cell.row == last_row and re.search(r"\d", cell.text)}
    return not (numbered and all(re.search(r"\d|^\W*$", c.text) for c in first if c.column in numbered))
