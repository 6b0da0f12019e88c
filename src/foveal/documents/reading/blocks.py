"""Stacks a layer's lines into paragraphs, by their spacing, indents and styles."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median

from foveal.documents.reading.rules import Rules
from foveal.media.layer.words import Font, Line, Word
from foveal.utils.boxes import Box, around

BULLET = re.compile("[·•◦▪▫■□●○‣∙⁃◆◇►▶➢➤✓☐☒*\u2013-]")  # noqa: RUF001
NUMBER = re.compile(r"\(?(?:\d{1,3}|[a-zA-Z]|[ivxIVX]{1,5})[.)]|\[\d{1,3}\]")
_LABEL = re.compile(rf"{BULLET.pattern}|{NUMBER.pattern}|\d{{1,2}}(?:\.\d{{1,2}})*\.?")
_SENTENCE_END = re.compile(r"[.:;?!。][\"'”)\]\d]*$")
_LEADER = re.compile(r"(?:\. ?){5}")
_DRAWN = Font("drawn")
# These distances are in multiples of the font's size.
_WIDEST_JOIN = 4
_WIDEST_PITCH = 2.6
_USUAL_PITCH = 1.3
_INDENT = 0.6


@dataclass(eq=False)
class Block:
    lines: list[Line]
    follows: "Block | None" = None
    """The block above, if nothing but a short line parts the two. They may be one paragraph."""

    @cached_property
    def box(self) -> Box:
        return around(line.box for line in self.lines)

    @cached_property
    def length(self) -> int:
        return sum(len(line.text) for line in self.lines)

    @cached_property
    def is_prose(self) -> bool:
        words = sum(count_words(line) for line in self.lines if not has_leader(line))
        return len(self.lines) > 1 and words > 4.5 * len(self.lines)


class Levels:
    """Finds the lines near a baseline without a look at all the others."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = sorted((line for line in lines if line.is_upright), key=lambda line: line.baseline)
        self._baselines = [line.baseline for line in self._lines]

    def near(self, line: Line, first: float, last: float) -> list[Line]:
        """Those from `first` to `last` times its size below it."""
        start, end = (bisect_left(self._baselines, line.baseline + by * line.size) for by in (first, last))
        return [other for other in self._lines[start:end] if other is not line]


def count_words(line: Line) -> int:
    """Only those of a language count, and no figures or mathematics."""
    text = " ".join(word.text for word in line.words if not word.font.is_math)
    return len(re.findall(r"[\u3040-\u9fff]{2}|[^\W\d_]{2,}", text))


def ends_sentence(line: Line) -> bool:
    return bool(_SENTENCE_END.search(line.text))


def has_leader(line: Line) -> bool:
    """Dots lead the eye from one cell of a table to the next."""
    return bool(_LEADER.search(line.text))


def marker_of(line: Line) -> str:
    first, space, _ = line.text.partition(" ")
    if space and (BULLET.fullmatch(first) or NUMBER.fullmatch(first)):
        return first
    return line.words[0].text if line.words[0].text in "•◦▪●☐☒" and len(line.words) > 1 else ""


def is_drawn(word: Word) -> bool:
    """Such a bullet is a shape on the page, and no character of the file."""
    return word.font is _DRAWN


def whole_lines(lines: Sequence[Line], rules: Rules) -> list[Line]:
    """A label joins the text beside it, and so do the parts of a line that was stretched to its margins."""
    levels, joined, taken = Levels(lines), [], set()
    for line in sorted(lines, key=lambda line: -line.box.right if line.is_right_to_left else line.box.left):
        if line not in taken:
            taken.add(line)
            while (after := _next_part(line, levels, rules)) and after not in taken:
                taken.add(after)
                line = replace(line, words=line.words + after.words)
            joined.append(_with_drawn_bullet(line, rules))
    return sorted(joined, key=lambda line: line.order)


def _next_part(line: Line, levels: Levels, rules: Rules) -> Line | None:
    if not line.is_upright or line.is_right_to_left:
        return None
    beside = [each for each in levels.near(line, -0.3, 0.3) if each.box.left > line.box.right]
    after = min(beside, key=lambda each: each.box.left, default=None)
    if not after or after.is_right_to_left or after.box.left - line.box.right > _WIDEST_JOIN * line.size:
        return None
    gap = Box(line.box.right, line.box.top, after.box.left, line.box.bottom)
    if rules.down(gap):
        return None
    if _LABEL.fullmatch(line.text):
        is_next = 0 < after.order - line.order <= len(line.text) + 1
        return after if count_words(after) and (is_next or not line.text.isdecimal()) else None
    bridges = [
        each
        for each in levels.near(line, -1.6, 1.6)
        if abs(each.box.left - line.box.left) < 2 * line.size and each.box.right > after.box.right - line.size
    ]
    return after if any(count_words(each) > 2 for each in bridges) else None


def _with_drawn_bullet(line: Line, rules: Rules) -> Line:
    left, size = line.box.left, line.size
    box = Box(left - 1.8 * size, line.baseline - 0.7 * size, left - 0.15 * size, line.baseline + 0.05 * size)
    if not line.is_upright or line.is_right_to_left or marker_of(line) or not rules.has_blob(box):
        return line
    bullet = Word(
        "•", line.box._replace(left=left - size, right=left - size / 2), _DRAWN, size, line.baseline
    )
    return replace(line, words=[bullet, *line.words])


def blocks_of(lines: Sequence[Line], rules: Rules) -> list[Block]:
    """In the file's order."""
    levels = Levels(lines)
    pairs = [
        (above, line)
        for line in lines
        if line.is_upright
        and (above := _only_neighbour(line, levels, -1))
        and _only_neighbour(above, levels, 1) is line
        and abs(above.size - line.size) < 0.07 * line.size
    ]
    pitches = defaultdict(list)
    for above, line in pairs:
        if count_words(above) > 3 and not ends_sentence(above) and _may_go_on(line):
            pitches[round(line.size)].append(line.baseline - above.baseline)
    below = {}
    for above, line in pairs:
        usual = median(pitches[round(line.size)] or [_USUAL_PITCH * line.size])
        whole = around((above.box, line.box))
        between = whole._replace(top=above.baseline + 0.3 * line.size, bottom=line.box.top)
        if line.baseline - above.baseline < 1.22 * usual and not rules.across(between):
            below[above] = line
    blocks: list[Block] = []
    inner = set(below.values())
    for first in (line for line in lines if line not in inner):
        stack = [first]
        while stack[-1] in below:
            stack.append(below[stack[-1]])
        blocks += _paragraphs(stack)
    return blocks


def _may_go_on(line: Line) -> bool:
    return line.text[0].isalpha() and not line.text[0].isupper()


def _only_neighbour(line: Line, levels: Levels, direction: int) -> Line | None:
    reach = sorted((0.6 * direction, _WIDEST_PITCH * direction))
    near = [each for each in levels.near(line, *reach) if each.box.shared_width(line.box) > 0][::direction]
    is_alone = len(near) == 1 or (near and abs(near[1].baseline - near[0].baseline) > 0.4 * line.size)
    return near[0] if is_alone else None


def _paragraphs(stack: list[Line]) -> Iterator[Block]:
    is_mirrored = sum(line.is_right_to_left for line in stack) > len(stack) / 2
    boxes = {
        line: line.box._replace(left=-line.box.right, right=-line.box.left) if is_mirrored else line.box
        for line in stack
    }
    block = Block(stack[:1])
    for place, (above, line) in enumerate(pairwise(stack)):
        upper, lower, size = boxes[above], boxes[line], line.size
        # Text may flow around a picture, so the margin is that of the lines nearby.
        margin = max(boxes[each].right for each in stack[max(0, place - 1) : place + 3])
        first_word = line.words[0].box.width if " " in line.text or len(line.text) < 20 else size
        is_short = margin - upper.right > first_word + size and not above.text.endswith("-")
        is_first, indent = len(block.lines) == 1, (lower.left - upper.left) / size
        is_centred = abs(upper.x - lower.x) < 0.3 * size and abs(indent) > _INDENT
        is_over = is_short or ends_sentence(above)
        marker = marker_of(line)
        if has_leader(above) or (opens_with_mark(line) and opens_with_mark(block.lines[0])):
            is_new = True
        elif marker and (marker in "•◦▪●☐☒" or is_over or marker_of(block.lines[0])) and indent < 4:
            is_new = bool(BULLET.fullmatch(marker)) or is_over or indent < -_INDENT
        elif _style(above) != _style(line) and (is_over or is_first):
            is_new = is_short or _style(line) != _style_of(above.words[-1])
        else:
            is_new = (
                not is_centred and abs(indent) > _INDENT and (is_over if is_first else is_over or indent < 0)
            )
            is_new = is_new and not (is_first and indent < 0 and not is_short)
        if is_new or (is_short and not is_centred):
            yield block
            is_sure = is_new or (not is_first and ends_sentence(above))
            block = Block([], None if is_sure else block)
        block.lines.append(line)
    yield block


def opens_with_mark(line: Line) -> bool:
    """As a footnote does."""
    return line.words[0].baseline < line.baseline - 0.2 * line.size


def _style(line: Line) -> tuple[bool, bool]:
    """A line is bold, or of a fixed width, only if all its letters are."""
    styles = [_style_of(word) for word in line.words if any(map(str.isalpha, word.text))] or [(False, False)]
    return all(is_bold for is_bold, _ in styles), all(is_fixed for _, is_fixed in styles)


def _style_of(word: Word) -> tuple[bool, bool]:
    return word.font.is_bold, word.font.is_fixed
