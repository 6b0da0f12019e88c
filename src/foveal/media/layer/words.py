"""A page's text layer as data. All lengths are in pixels of the drawn page, once that is upright."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.media.pixels import Pixels
from foveal.utils.boxes import Box, around

Grey = NDArray[np.uint8]
Turn = Literal[0, 90, 180, 270]
UNKNOWN = "\ufffd"  # It stands for a glyph whose character the file does not tell.


class Font(NamedTuple):
    name: str
    is_bold: bool = False
    is_italic: bool = False
    is_fixed: bool = False
    is_math: bool = False


@dataclass(eq=False)
class Word:
    """A word, or a part of one that has a style of its own."""

    text: str
    box: Box
    font: Font
    size: float
    baseline: float
    is_attached: bool = False
    """Whether it follows the word before it without a space."""
    is_struck: bool = False
    link: str | None = None


@dataclass(eq=False)
class Line:
    """Words on one baseline with no wide gap between them, in the order in which they are read."""

    words: list[Word]
    order: int
    """Its place in the file, which is often the order of reading."""
    is_upright: bool = True
    is_right_to_left: bool = False

    @cached_property
    def box(self) -> Box:
        return around(word.box for word in self.words)

    @cached_property
    def text(self) -> str:
        return "".join(" " * (not word.is_attached) + word.text for word in self.words).lstrip()

    @cached_property
    def main_word(self) -> Word:
        """One in the size and on the baseline of the line itself, and so no script or initial."""
        letters = Counter[int]()
        for word in self.words:
            letters[round(word.size)] += len(word.text)
        usual = letters.most_common(1)[0][0]
        size = max(each for each in letters if each <= 1.6 * usual)
        size = size if size > 1.15 * usual and letters[size] > 0.15 * letters.total() else usual
        alike = sorted((word for word in self.words if round(word.size) == size), key=lambda w: w.baseline)
        return alike[len(alike) // 2]

    @property
    def size(self) -> float:
        return self.main_word.size

    @property
    def style(self) -> tuple[Font, int]:
        return self.main_word.font, round(self.size)

    @property
    def baseline(self) -> float:
        return self.main_word.baseline


@dataclass
class TextLayer:
    lines: list[Line]
    pixels: Pixels
    background: Grey
    """The page as it is drawn without those lines."""
    turn: Turn
    """The degrees by which the page was turned counterclockwise, so that most of its text is upright."""
    pixels_per_point: float
