"""Gives headings and list items their levels, across the pages of a document."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from foveal.documents.blocks import LIST_KINDS, MARGIN_KINDS
from foveal.documents.page import ReadPage
from foveal.parsers.elements import Box, Element

_DEEPEST_HEADING = 5  # Markdown and HTML have six levels, and the first is the title's.
_DEEPEST_ITEM = 8
_LONGEST_HEADING = 120  # characters
_SAME_SIZE = 1.04  # as a ratio
_DECIMAL = re.compile(r"(?:§ ?)?(?:\d{1,2}|[A-Z](?=\.\d))((?:\.\d{1,2})*)[.)]?\s")
_NAMED = re.compile(r"(?:chapter|appendix|annex) (?:\d+|[A-Z]|[IVX]+)\b", re.IGNORECASE)
_ROMAN = re.compile(r"[IVX]+\.\s")
_LETTER = re.compile(r"([A-Z])\.\s")
# These are shares of the page's width. Boxes are inexact, so like markers need more to be nested.
_INDENT = 0.008
_INDENT_OF_LIKE = 0.02


@dataclass
class _Heading:
    element: Element
    depth: int | None
    """By its numbering."""

    @property
    def is_bold(self) -> bool:
        return _is_bold(self.element)


def _is_bold(element: Element) -> bool:
    return all(span.is_bold for span in element.spans if span.text.strip())


def set_heading_levels(pages: Sequence[ReadPage]) -> None:
    """A heading stands below the nearest earlier one that outranks it."""
    _find_untagged([element for page in pages for element in page.elements])
    elements = [element for page in pages for element in page.elements if element.kind == "heading"]
    headings = [_Heading(*pair) for pair in zip(elements, _depths(elements), strict=True)]
    if headings and _is_title(headings, pages):
        headings.pop(0).element.kind = "title"
    above: list[tuple[_Heading, int]] = []
    levels = []
    for heading in headings:
        while above and not _outranks(above[-1][0], heading):
            above.pop()
        stated = heading.depth or (1 if heading.element.font_size else heading.element.level)
        levels.append(max(stated, above[-1][1] + 1 if above else 1))
        above.append((heading, levels[-1]))
    for heading, level in zip(headings, levels, strict=True):
        heading.element.level = min(level, _DEEPEST_HEADING)


def _find_untagged(elements: list[Element]) -> None:
    """The model takes some headings for text. They are set like others, and larger than the body."""
    characters = Counter[float]()
    for element in elements:
        if element.font_size and element.kind in ("text", "list_item"):
            characters[element.font_size] += len(element.text)
    body = max(characters, key=characters.__getitem__, default=0)
    styles = {(element.font_size, _is_bold(element)) for element in elements if element.kind == "heading"}
    for element in elements:
        text = element.text
        is_line = len(text) <= _LONGEST_HEADING and not text.endswith(tuple(".,:;"))
        is_large = (element.font_size or 0) > _SAME_SIZE * body
        is_set_alike = (element.font_size, _is_bold(element)) in styles
        if element.kind == "text" and is_line and is_large and is_set_alike and any(map(str.isalpha, text)):
            element.kind = "heading"


def _depths(headings: list[Element]) -> list[int | None]:
    depths: list[int | None] = []
    has_roman = False
    next_letter = "A"
    for heading in headings:
        text = heading.text
        letter = _LETTER.match(text)
        if decimal := _DECIMAL.match(text):
            depths.append(1 + decimal[1].count("."))
        elif letter and letter[1] == next_letter:
            depths.append(1 + has_roman)
            next_letter = chr(ord(next_letter) + 1)
        elif _ROMAN.match(text):
            depths.append(1)
            has_roman = True
            next_letter = "A"
        else:
            depths.append(1 if _NAMED.match(text) else None)
    return depths


def _is_title(headings: list[_Heading], pages: Sequence[ReadPage]) -> bool:
    """The model often tags a title as a heading. It opens the first page, in the largest type."""
    first, *others = headings
    size = first.element.font_size
    if first.depth or not size or any(each.kind == "title" for page in pages for each in page.elements):
        return False
    is_first = pages[0].number == 1 and any(each is first.element for each in pages[0].elements)
    return is_first and all(size > _SAME_SIZE * (other.element.font_size or 0) for other in others)


def _outranks(upper: _Heading, lower: _Heading) -> bool:
    sizes = upper.element.font_size, lower.element.font_size
    if upper.depth and lower.depth and upper.depth < lower.depth:
        return True
    if not (sizes[0] and sizes[1]):
        return (upper.depth or upper.element.level) < (lower.depth or lower.element.level)
    if max(sizes[0], sizes[1]) > _SAME_SIZE * min(sizes[0], sizes[1]):
        return sizes[0] > sizes[1]
    return not (upper.depth and lower.depth) and upper.is_bold and not lower.is_bold


@dataclass
class _Level:
    marker: str
    style: str
    left: float


def set_list_levels(pages: Sequence[ReadPage]) -> None:
    """From the model's own nesting, or else from indentation and the style of the markers."""
    levels: list[_Level] = []
    for page in pages:
        last: Box | None = None
        for element in page.elements:
            if element.kind in LIST_KINDS:
                _place(element, levels, last)
                last = element.box
            elif element.kind not in (*MARGIN_KINDS, "footnote"):
                levels.clear()


def _place(item: Element, levels: list[_Level], last: Box | None) -> None:
    box = item.box
    new = _Level(item.marker, _style(item, levels), box.left if box else 0)
    if item.level > 1 or not box or not levels:
        depth = min(item.level - 1, len(levels))
    elif last and box.top >= last.top and box.left < last.right:
        depth = _indented(new, levels, opens_level=item.marker == new.style and item.marker.islower())
    else:  # In a new column, only the marker tells which level goes on.
        depth = next((place for place, level in enumerate(levels) if level.style == new.style), 0)
        shift = new.left - levels[depth].left
        for level in levels:
            level.left += shift
    levels[min(depth, _DEEPEST_ITEM - 1) :] = [new]
    item.level = len(levels)


def _indented(new: _Level, levels: list[_Level], opens_level: bool) -> int:
    for depth, level in reversed(list(enumerate(levels))):
        if level.style == new.style and abs(new.left - level.left) <= _INDENT_OF_LIKE:
            return depth
    for depth, level in reversed(list(enumerate(levels))):
        if new.left - level.left > _INDENT:
            return depth + 1
        if new.left - level.left >= -_INDENT:
            return depth + opens_level
    return 0


def _style(item: Element, levels: list[_Level]) -> str:
    """The marker that would begin its list, such as "(a)"."""
    if item.kind == "checkbox":
        return "checkbox"
    if not (letters := re.search(r"[a-zA-Z]+", item.marker)):
        return re.sub(r"\d+", "1", item.marker)
    before = item.marker.replace(letters[0], chr(ord(letters[0][0]) - 1))
    follows_letter = any(level.marker == before for level in levels)
    first = "a" if follows_letter or letters[0].lower().strip("ivx") else "i"
    return item.marker.replace(letters[0], first if letters[0].islower() else first.upper())
