"""Cuts a table's lines into phrases, and finds the columns in which those line up."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

import numpy as np

from foveal.documents.reading.blocks import BULLET, has_leader, is_drawn
from foveal.documents.reading.rules import Rules
from foveal.media.layer.words import Line, Word
from foveal.utils.boxes import Box, around

_WIDEST_SPACE, _WIDEST_FIXED_SPACE = 0.42, 0.85  # in multiples of the font's size
_CURRENCY = re.compile("[$€£¥]")
_LEADER = re.compile(r"[.·…]+")
_LONG_LEADER = "....."


def phrases_of(lines: Sequence[Line], rules: Rules) -> Iterator[Line]:
    """No phrase holds a gap that is wider than a space, or a rule."""
    is_led = any(map(has_leader, lines))
    for line in lines:
        phrase: list[Word] = []
        printed = [word for word in line.words if not is_drawn(word)]
        for word in _without_leaders(printed) if is_led else printed:
            if phrase and line.is_upright and _are_apart(phrase[-1], word, line, rules):
                yield replace(line, words=phrase)
                phrase, word = [], replace(word, is_attached=False)
            phrase.append(word)
        if phrase:
            yield replace(line, words=phrase)


def _without_leaders(words: list[Word]) -> Iterator[Word]:
    for word, after in zip_longest(words, words[1:]):
        if not _LEADER.fullmatch(word.text):
            is_touched = after and _LEADER.fullmatch(after.text)
            yield from _between_dots(replace(word, text=word.text.rstrip(".")) if is_touched else word)


def _between_dots(word: Word) -> Iterator[Word]:
    """A leader may touch the words at its ends. Its dots are about half as wide as their letters."""
    if _LONG_LEADER not in word.text:
        yield word
        return
    parts = re.split(r"\.{5,}", word.text)
    left, top, right, bottom = word.box
    if parts[0]:
        yield replace(word, text=parts[0], box=Box(left, top, left + len(parts[0]) * word.size / 2, bottom))
    if rest := " ".join(parts[1:]).strip():
        yield replace(
            word, text=rest, box=Box(right - len(rest) * word.size / 2, top, right, bottom), is_attached=False
        )


def _are_apart(before: Word, word: Word, line: Line, rules: Rules) -> bool:
    gap = -before.box.shared_width(word.box)
    left = min(before.box.right, word.box.right)
    if gap > 0.1 * line.size and rules.down(Box(left - 1, line.box.top, left + gap + 1, line.box.bottom)):
        return True
    widest = _WIDEST_FIXED_SPACE if word.font.is_fixed else _WIDEST_SPACE
    is_bullet = BULLET.fullmatch(before.text) and word.text[0].isalpha() and gap < 1.5 * line.size
    return gap > widest * line.size and not is_bullet


def with_currencies(row: list[Line]) -> list[Line]:
    """Accounts put the sign at the left of the column, and far from its figure."""
    joined: list[Line] = []
    for phrase in row:
        if (
            joined
            and _CURRENCY.fullmatch(joined[-1].text)
            and re.match(r"[-\d(\u2212\u2014][^a-z]*$", phrase.text)
        ):
            phrase = replace(phrase, words=joined.pop().words + phrase.words)
        joined.append(phrase)
    return joined


def separators_of(rows: Sequence[Sequence[Line]], rules: Rules) -> list[float]:
    """Where one column ends and the next begins. Only a cell that spans columns crosses such a place."""
    phrases = [phrase.box for row in rows for phrase in row]
    whole = around(phrases)
    gaps = [
        Box(before.box.right, before.box.top, after.box.left, before.box.bottom)
        for row in rows
        for before, after in pairwise(row)
        if before.box.right < after.box.left
    ]
    crossings = _counts(phrases, whole)
    separators = [middle + whole.left for middle in _middles(crossings == 0)]
    weights = {gap: 3 if rules.down(gap) else 1 for gap in gaps}
    while gaps := [gap for gap in gaps if not any(gap.left <= x <= gap.right for x in separators)]:
        support = _counts([gap for gap in gaps for _ in range(weights[gap])], whole)
        scores = np.where(support > 0, support - 0.6 * crossings, 0)
        if scores.max() <= 0:
            break
        separators.append(_middles(scores == scores.max())[0] + whole.left)
    return _needed(sorted(separators), rows, rules)


def columns_of(phrase: Line, separators: Sequence[float]) -> range:
    slack = min(0.3 * phrase.size, phrase.box.width / 3)
    return range(
        bisect(separators, phrase.box.left + slack), bisect(separators, phrase.box.right - slack) + 1
    )


def _counts(boxes: Sequence[Box], whole: Box) -> np.ndarray:
    """How many of the boxes cover each pixel from the table's left edge to its right."""
    counts = np.zeros(int(whole.width) + 1)
    for box in boxes:
        counts[int(box.left - whole.left) + (box.left > whole.left) : int(box.right - whole.left) + 1] += 1
    return counts


def _middles(marks: np.ndarray) -> list[float]:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False))
    return [float(start + end - 1) / 2 for start, end in zip(edges[0::2], edges[1::2], strict=True)]


def _needed(separators: list[float], rows: Sequence[Sequence[Line]], rules: Rules) -> list[float]:
    """A heading at the left of a wide column, over figures at its right, is not a column of its own."""
    for place in reversed(range(len(separators))):
        spans = [[columns_of(phrase, separators) for phrase in row] for row in rows]
        left, right = (
            {number for number, row in enumerate(spans) if range(column, column + 1) in row}
            for column in (place, place + 1)
        )
        is_parted = any(
            before[-1] == place and after[0] == place + 1 for row in spans for before, after in pairwise(row)
        )
        if not left or not right or (not is_parted and min(max(left), max(right)) < 2):
            del separators[place]
    return separators
