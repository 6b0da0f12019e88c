"""Turns a layer's lines into running text, with its styles, scripts and mathematics."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median
from typing import Literal

from foveal.documents.reading.latex import FUNCTIONS, is_small, latex_of
from foveal.documents.reading.rules import Rules
from foveal.media.layer.words import Line, Word
from foveal.parsers.elements import Span

_DIVIDED = re.compile(r"([\w-]*[^\W\d_])[-\u2010]$")
_PREFIXES = ("self", "well", "non", "cross", "half", "high", "low", "long", "short", "full")
_NO_SPACE_AFTER = re.compile(r"\S[-\u2010\u2013\u2014/]$|[\u3000-\u9fff\uff00-\uffef]$")
_NEUTRAL = re.compile(r"[\d=+<>()\[\]|/.,:;!\u0391-\u03a9\u2206]+")  # TeX takes these from the text's font.
_WORD = re.compile(r"\w+(?:-\w+)*")


class Typesetting:
    """Knows the page's words, which tell whether a hyphen at the end of a line belongs to its word."""

    def __init__(self, lines: Sequence[Line], rules: Rules, is_common: Callable[[str], bool]) -> None:
        """`is_common` tells a word that the language uses often."""
        self._rules, self._is_common = rules, is_common
        self._words = {word for line in lines for word in _WORD.findall(line.text.casefold())[1:-1]}

    def spans(self, lines: Sequence[Line]) -> list[Span]:
        spans: list[Span] = []
        for place, line in enumerate(lines):
            following = list(self._line(line))
            if not spans:
                spans = following
                continue
            last = spans[-1]
            if last.is_math and following[0].is_math and re.search(r"[-+=<>,]$|\\\w+$", last.text):
                spans[-1] = replace(last, text=f"{last.text} {following.pop(0).text}")
            elif not last.is_math and self._is_divided(lines[place - 1], line):
                spans[-1] = replace(last, text=last.text[:-1])
            elif last.is_math or not _is_unbroken(lines[place - 1], line):
                spans.append(Span(" "))
            spans += following
        return _joined(spans)

    def latex(self, line: Line) -> str:
        return latex_of(line.words, line.size, line.baseline, self._rules)

    def _is_divided(self, above: Line, line: Line) -> bool:
        divided, rest = _DIVIDED.search(above.text), _WORD.match(line.text)
        if not divided or not rest:
            return False
        head, tail = divided[1].casefold(), rest[0].casefold()
        if head + tail in self._words:
            return True
        if not (rest[0][0].islower() or (divided[1].isupper() and rest[0].isupper())):
            return False
        if f"{head}-{tail}" in self._words or "-" in head + tail:
            return False
        if self._is_common(head + tail):
            return True
        are_words = all(part in self._words or self._is_common(part) for part in (head, tail))
        return head not in _PREFIXES and not (are_words and len(head) > 2 and len(tail) > 3)

    def _line(self, line: Line) -> Iterator[Span]:
        for place, (is_math, words) in enumerate(_stretches(line)):
            if place and not words[0].is_attached:
                yield Span(" ")
            if is_math:
                yield Span(latex_of(words, line.size, line.baseline, self._rules), is_math=True)
            else:
                word = words[0]
                is_bold, is_italic = word.font.is_bold, word.font.is_italic and not word.font.is_math
                yield Span(
                    word.text, is_bold, is_italic, word.is_struck, False, _script(word, line), word.link
                )


def _is_unbroken(above: Line, line: Line) -> bool:
    """Whether the two lines meet without a space."""
    end, start = above.words[-1], line.words[0]
    is_address = end.link is not None and end.link == start.link and end.text + start.text in end.link
    return is_address or bool(_NO_SPACE_AFTER.search(above.text))


def code_of(lines: Sequence[Line]) -> str:
    """With the indents, the alignment and the empty lines that the page shows."""
    words = [word for line in lines for word in line.words]
    width = median(word.box.width / len(word.text) for word in words) or 1
    left = min(word.box.left for word in words)
    rows = rows_of(lines)
    steps = [below[0].baseline - above[0].baseline for above, below in pairwise(rows)]
    texts = []
    for row, step in zip(rows, [0, *steps], strict=True):
        text, end = "", left
        for word in (word for line in row for word in line.words):
            spaces = round((word.box.left - end) / width)
            # A listing spreads each token over its columns, which leaves small gaps that are no spaces.
            if word.font.is_fixed:
                spaces = int((word.box.left - end) / width + 0.3)
            elif text:
                spaces = 0 if word.is_attached else max(1, spaces)
            text += " " * spaces + word.text
            end = word.box.right
        texts += [""] * (step > 1.6 * min(steps, default=0)) + [text]
    return "\n".join(texts)


def rows_of(lines: Sequence[Line]) -> list[list[Line]]:
    """Lines that stand side by side, from the top and from the left."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=_level):
        if not rows or _level(line) - _level(rows[-1][0]) > 0.35 * line.size:
            rows.append([])
        rows[-1].append(line)
    return [sorted(row, key=lambda line: line.box.left) for row in rows]


def _level(line: Line) -> float:
    return line.baseline if line.is_upright else line.box.bottom


def _script(word: Word, line: Line) -> Literal["super", "sub"] | None:
    rise = (line.baseline - word.baseline) / line.size
    if not line.is_upright or not is_small(word, line.size) or -0.08 < rise < 0.2:
        return None
    return "super" if rise > 0 else "sub"


def _stretches(line: Line) -> Iterator[tuple[bool, list[Word]]]:
    """Each formula's words together, and every other word alone."""

    def may_be_math(word: Word) -> bool:
        name = word.text.strip("()[]=+,.;:0123456789")
        is_symbol = (word.font.is_bold and len(name) == 1) or FUNCTIONS.fullmatch(name)
        return bool(word.font.is_math or _NEUTRAL.fullmatch(word.text) or is_symbol or _script(word, line))

    for is_candidate, group in groupby(line.words, may_be_math):
        words = list(group)
        letters = [word for word in words if word.font.is_math and any(map(str.isalpha, word.text))]
        if not is_candidate or all(_script(word, line) for word in letters):
            yield from ((False, [word]) for word in words)
            continue
        before, after = [], []
        while not words[0].font.is_math and words[0].text[-1] in ".,:;)]" and words[0].text[0] not in "([":
            before.append(words.pop(0))
        last = words[-1]
        text = "".join(word.text for word in words)
        ending = r"[.,:;)]+$" if text.count(")") > text.count("(") + text.count("[") else r"[.,:;]+$"
        if found := re.search(ending, last.text):
            after.append(replace(last, text=found[0], is_attached=True))
            words[-1:] = [replace(last, text=last.text[: found.start()])] if found.start() else []
        yield from ((False, [word]) for word in before)
        yield True, words
        yield from ((False, [word]) for word in after)


def _joined(spans: list[Span]) -> list[Span]:
    """A space between two words of one style has that style too."""
    styles = [replace(span, text="") for span in spans]
    for place in range(1, len(spans) - 1):
        if (
            spans[place].text == " "
            and styles[place - 1] == styles[place + 1]
            and not styles[place + 1].is_math
        ):
            styles[place] = styles[place + 1]
    return [
        replace(style, text="".join(span.text for _, span in group))
        for style, group in groupby(zip(styles, spans, strict=True), lambda pair: pair[0])
    ]
