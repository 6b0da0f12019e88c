"""Finds running headers, footers and page numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Literal

from foveal.documents.blocks import MARGIN_KINDS
from foveal.documents.page import ReadPage
from foveal.parsers.elements import Box, Element

Headers = Literal["auto", "keep", "drop"]

# These are shares of the page.
_MARGIN = 0.12
_WIDE_MARGIN = 0.2  # holds a header only if the page's body lies further in
_SIDE_MARGIN = 0.09
_TWO_LINES = 0.04
_SAME_PLACE = 0.015

_LONGEST_LINE = 120  # characters
_PAGE = r"(?:page|pg?\.|seite|p[aá]g(?:ina|\.)|стр\.|第)"
_ROMAN = r"(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3})"
_PAGE_NUMBER = re.compile(
    rf"\W*(?:{_PAGE}:? ?)?(?:\d{{1,5}}|(?:\d\d?|[a-z])-\d{{1,3}}|{_ROMAN})"
    r"(?: ?(?:/|of|von|de|sur|di) ?\d{1,5})?(?: ?[页頁쪽])?\W*"
)
_BEFORE_PAGE_NUMBER = re.compile(rf"(?:^\W*|{_PAGE}:? ?|[|·•\u2013—/-] )$")
_FRONT_MATTER = 30  # pages by which a printed number may lag


@dataclass(eq=False)
class _Line:
    page: int
    element: Element
    side: Literal["page_header", "page_footer"]

    @property
    def is_tagged(self) -> bool:
        return self.element.kind in MARGIN_KINDS

    @property
    def top(self) -> float:
        return self.element.box.top if self.element.box else 0

    @property
    def text(self) -> str:
        return self.element.text.casefold()


def with_headers(pages: list[ReadPage], headers: Headers) -> list[ReadPage]:
    """Those that stay come first and last on their page. What was wrongly tagged as one becomes text."""
    lines = [line for page in pages for line in _margin_lines(page)]
    running = _repeated(lines, len(pages))
    running |= {line for line in lines if line.is_tagged and _is_page_number(line.text)}
    found = {id(line.element): line for line in lines if line.is_tagged or line in running}
    result = []
    for page in pages:
        elements = []
        for element in page.elements:
            line = found.get(id(element))
            if line is None:
                elements.append(replace(element, kind="text") if element.kind in MARGIN_KINDS else element)
            elif headers == "keep" or (headers == "auto" and line not in running):
                elements.append(replace(element, kind=line.side))
        elements.sort(key=lambda element: {"page_header": -1, "page_footer": 1}.get(element.kind, 0))
        result.append(replace(page, elements=elements))
    return result


def _is_page_number(text: str) -> bool:
    return len(text) <= _LONGEST_LINE and bool(_PAGE_NUMBER.fullmatch(text))


def _margin_lines(page: ReadPage) -> Iterator[_Line]:
    body = [element.box for element in page.elements if element.box and element.kind not in MARGIN_KINDS]
    body_top = min((box.top for box in body), default=1)
    body_bottom = max((box.bottom for box in body), default=0)
    for place, element in enumerate(page.elements):
        box, is_tagged = element.box, element.kind in MARGIN_KINDS
        if not is_tagged and (element.kind not in ("text", "heading") or len(element.text) > _LONGEST_LINE):
            continue
        if box is None:  # Some models write no boxes.
            is_top = place == 0 and len(page.elements) > 1
            is_bottom = place == len(page.elements) - 1 > 0 and not page.is_incomplete
        elif is_tagged:
            is_beside = box.right <= _SIDE_MARGIN or box.left >= 1 - _SIDE_MARGIN
            is_top = box.bottom <= max(_MARGIN, min(_WIDE_MARGIN, body_top + _SAME_PLACE))
            is_bottom = box.top >= min(1 - _MARGIN, max(1 - _WIDE_MARGIN, body_bottom - _SAME_PLACE))
            is_bottom |= is_beside
        else:
            is_outermost = box.top <= body_top or box.bottom >= body_bottom
            margin = _WIDE_MARGIN if is_outermost and _is_page_number(element.text.casefold()) else _MARGIN
            is_top = _is_line(box) and box.bottom <= margin
            is_bottom = _is_line(box) and box.top >= 1 - margin
        if is_top or is_bottom:
            yield _Line(page.number, element, "page_header" if is_top else "page_footer")


def _is_line(box: Box) -> bool:
    return box.bottom - box.top <= _TWO_LINES


def _repeated(lines: list[_Line], page_count: int) -> set[_Line]:
    groups: dict[tuple[object, ...], list[_Line]] = defaultdict(list)
    for line in lines:
        for key in _keys(line):
            groups[line.side, *key].append(line)
    found: set[_Line] = set()
    for group in groups.values():
        tagged = [line for line in group if line.is_tagged]
        top = median_low(line.top for line in tagged or group)
        aligned = [line for line in group if line.is_tagged or abs(line.top - top) <= _SAME_PLACE]
        numbers = {line.page for line in aligned}
        if len(numbers) < 2:
            continue
        if tagged:
            found.update(line for line in aligned if line.element.kind != "heading" or len(tagged) > 1)
        # Body text may recur by chance, but hardly on page after page.
        elif len(numbers) >= min(3, page_count) and 3 * len(numbers) > max(numbers) - min(numbers):
            found.update(line for line in aligned if line.element.kind == "text")
    return found


def _keys(line: _Line) -> Iterator[tuple[object, ...]]:
    """Lines are alike if only a page number differs. Any other number may be a total, and must stay."""
    text = line.text
    yield (text,)
    for number in re.finditer(r"(?<![\w.,])\d{1,5}(?![\w.,])", text[: 2 * _LONGEST_LINE]):
        before, lag = text[: number.start()], line.page - int(number[0])
        if _BEFORE_PAGE_NUMBER.search(before) or (line.is_tagged and abs(lag) <= _FRONT_MATTER):
            yield before, lag, text[number.end() :]
