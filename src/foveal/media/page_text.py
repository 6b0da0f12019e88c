"""The text that a PDF's page shows, as a model is given it. Hidden words are never part of it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from foveal.errors import too_long
from foveal.media.image import Image
from foveal.media.layer.words import UNKNOWN, Line, TextLayer
from foveal.utils.notices import notice_once

_FIELD_FONT = "form field"
_FEW_CHARACTERS = 100  # as in a stamp or a page number on a scan
_INK_CONTRAST, _LEAST_INK = 60, 0.005  # of 255, and of the page
_WORD = re.compile(r"\S{1,32}")  # a token at least, also where a script has no spaces
_Picture = TypeVar("_Picture")


class PageText(NamedTuple):
    text: str
    needs_picture: bool
    """Whether the text cannot stand for the page, as with a scan."""

    def beside(self, picture: _Picture, content: str) -> list[_Picture | str]:
        """What stands for the page in a prompt, if `content` is "text" or "both"."""
        pictures = [picture] if content == "both" or self.needs_picture else []
        return [*pictures, self.text] if self.text else [*pictures]


class PageBudget:
    """Refuses a prompt once its pages so far cannot fit, as reading the rest of a book takes a minute."""

    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length
        self._pages = self._words = 0

    def charge(self, page: PageText) -> None:
        self._pages += 1
        self._words += len(_WORD.findall(page.text))
        if self._max_length and self._words > self._max_length:
            detail = f"it has {self._words:,} words in its first {self._pages:,} pages alone. Send less"
            raise too_long(self._max_length, detail)


def page_text(image: Image, number: int) -> PageText:
    for doubt in image.doubts:  # The picture, which has them as notes, may be left out.
        notice_once(f"page {number}: {doubt}.")
    if (layer := image.layer()) is None:
        return PageText("", needs_picture=True)
    text = _joined(_in_order(layer.lines))
    if text.count(UNKNOWN) > len(text) / 4:
        return PageText("", needs_picture=True)
    needs_picture = len(text) < _FEW_CHARACTERS and _has_other_ink(layer)
    return PageText(f"Page {number}:\n{text}\n\n" if text or not needs_picture else "", needs_picture)


def _in_order(lines: Sequence[Line]) -> list[Line]:
    """A form is read row by row, as the file's order has its values apart from their labels."""
    if not any(line.words[0].font.name == _FIELD_FONT for line in lines):
        return sorted(lines, key=lambda line: line.order)
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.baseline):
        if not rows or not _are_level(rows[-1][0], line):
            rows.append([])
        rows[-1].append(line)
    return [line for row in rows for line in sorted(row, key=lambda line: line.box.left)]


def _are_level(one: Line, other: Line) -> bool:
    return abs(one.baseline - other.baseline) < 0.6 * max(one.size, other.size)


def _joined(lines: Sequence[Line]) -> str:
    """Tabs part the cells of a row."""
    pieces = [_spelt(line) for line in lines[:1]]
    for earlier, line in pairwise(lines):
        pieces += ["\t" if _are_level(earlier, line) else "\n", _spelt(line)]
    return "".join(pieces)


def _spelt(line: Line) -> str:
    """Words that are struck out would otherwise read as if they still held."""
    return "".join(
        " " * (not word.is_attached) + (f"~~{word.text}~~" if word.is_struck else word.text)
        for word in line.words
    ).lstrip()


def _has_other_ink(layer: TextLayer) -> bool:
    shades = layer.background[::2, ::2]
    return bool((abs(shades - np.median(shades)) > _INK_CONTRAST).mean() > _LEAST_INK)
