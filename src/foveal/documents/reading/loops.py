"""Tells when a page's answer has fallen into a loop, and where to cut it."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence

from foveal.parsers import doclang, doctags
from foveal.parsers.markup import CELL_TAGS

TAG = re.compile(f"{doctags.TAG.pattern}|{doclang.TAG.pattern}")
# Text is compared by pieces: a tag, a number, part of a word, or one or two of the same sign.
_PIECE = re.compile(rf"{TAG.pattern}|\d{{1,9}}|[^\W\d_]{{1,12}}|(?P<sign>\S)(?P=sign)?")
_BOX = ("<loc_", "<location ")
_LONGEST_PERIOD = 400  # pieces, or a long paragraph
_SHORTEST_LOOP = 96  # pieces, which is more than the dots or dashes across a page
_REPEATS = 4
_REPEATS_OF_BOXES = 32  # a form may have the same label in many places
_REPEATS_OF_CELLS = 96  # more than the rows or the columns that fit on a page
_WINDOW = 200  # pieces


def find_loop(text: str, text_layer: str) -> int | None:
    """How many characters to keep, if the text ends in a loop."""
    found = list(_PIECE.finditer(text))[:-1]  # the last may be unfinished
    pieces = [piece[0] for piece in found]
    kept = _before_repeats(pieces, text_layer) or _before_excess(pieces, text_layer)
    return found[kept - 1].end() if kept else None


def _before_repeats(pieces: Sequence[str], text_layer: str) -> int | None:
    """Finds a stretch that repeats, exactly or with numbers that count upward, and keeps its first turn."""
    for period in range(1, min(_LONGEST_PERIOD, len(pieces) // _REPEATS) + 1):
        second = len(pieces)  # where the second turn starts
        while second > period and _follows(pieces[second - 1], pieces[second - 1 - period]):
            second -= 1
        run = pieces[second - period :]
        is_long = len(run) >= _SHORTEST_LOOP and len(run) >= period * _repeats_needed(run, period)
        if is_long and not _is_on_the_page(run, text_layer):
            return second
    return None


def _follows(piece: str, earlier: str) -> bool:
    if piece.isdecimal() and earlier.isdecimal():
        return int(piece) - int(earlier) in (0, 1)
    return piece == earlier or (piece.startswith(_BOX) and earlier.startswith(_BOX))


def _repeats_needed(run: Sequence[str], period: int) -> int:
    turn, before = run[-period:], run[-2 * period : -period]
    if any(piece.startswith(_BOX) for piece in turn):
        has_moved = any(a != b and a.startswith(_BOX) for a, b in zip(turn, before, strict=False))
        return _REPEATS_OF_BOXES if has_moved else _REPEATS
    return _REPEATS if CELL_TAGS.isdisjoint(turn) else _REPEATS_OF_CELLS


def _is_on_the_page(run: Sequence[str], text_layer: str) -> bool:
    """By counts, since a text layer has an order of its own."""
    shown = Counter(piece for piece in run if not TAG.fullmatch(piece))
    printed = Counter(piece[0] for piece in _PIECE.finditer(text_layer))
    return (shown & printed).total() > 0.8 * shown.total()


def _before_excess(pieces: Sequence[str], text_layer: str) -> int | None:
    """Finds an answer that is far longer than the text layer, however it varies.

    A layer lacks the words in pictures, so varied text is given the room of a whole page more.
    """
    shown = [index for index, piece in enumerate(pieces) if not TAG.fullmatch(piece)]
    excess = sum(len(pieces[index]) for index in shown) - 2 * len(text_layer)
    if not text_layer or excess < 500:
        return None
    end = len(shown)
    while end >= _WINDOW and _is_monotonous([pieces[index] for index in shown[end - _WINDOW : end]]):
        end -= _WINDOW // 4
    if end < len(shown):
        return shown[max(0, end - _WINDOW // 2)] + 1
    return len(pieces) if excess > 8000 else None


def _is_monotonous(pieces: Sequence[str]) -> bool:
    """Prose compresses to about a half, and tables of figures, which are left alone, to less."""
    data = " ".join(pieces).encode()
    is_figures = sum(not piece.isalpha() for piece in pieces) > 0.75 * len(pieces)
    return not is_figures and len(zlib.compress(data)) < 0.25 * len(data)
