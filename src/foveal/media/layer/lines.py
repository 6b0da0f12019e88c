"""Joins glyphs into words and lines, in the order in which they are read."""

import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from foveal.media.layer.glyphs import Glyph
from foveal.media.layer.words import Line, Word
from foveal.utils.boxes import Box, around

# These gaps are in multiples of the font's size.
_WORD_GAP = 0.14
_NEAR_GAP = 0.7  # Pieces this near are one line, whatever their order in the file.
_LINE_GAP = 1.5
_ASCENT, _DESCENT = 0.75, 0.2
_SPACING = "`\u00b4\u02c6\u02dc\u00af\u02d8\u02d9\u00a8\u02da\u02dd\u02c7\u00b8\u02db\u20d7"
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328\u20d7"
_ACCENTS = dict(zip(_SPACING, _COMBINING, strict=True))
_MARKED = ("ARABIC", "HEBREW")  # These scripts write vowels as marks.
_SIZE_VARIANT = re.compile("(?<=.)[\ufe00-\ufe0d]")  # TeX marks the larger forms of a sign with these.
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefe\u2f00-\u2fd5]+")


@dataclass(eq=False)
class _Placed:
    """A glyph, measured along and across its own baseline."""

    glyph: Glyph
    order: int
    start: float
    end: float
    baseline: float
    middle: float


@dataclass(eq=False)
class _Piece:
    """Glyphs that follow one another in the file and on the page."""

    main: _Placed
    start: float
    end: float
    glyphs: list[_Placed] = field(default_factory=list)

    def gap(self, other: "_Placed | _Piece") -> float:
        return max(other.start - self.end, self.start - other.end) / self.main.glyph.size

    def is_level_with(self, other: _Placed) -> bool:
        small, large = sorted((self.main, other), key=lambda each: each.glyph.size)
        size = large.glyph.size
        if size > 2.2 * small.glyph.size and not other.glyph.font.is_math:  # An initial spans several lines.
            return abs(small.baseline - large.baseline) < 0.1 * size < abs(small.start - large.start) / 15
        if abs(small.baseline - large.baseline) < 0.3 * size:
            return True
        # Scripts are off the baseline, and large signs hang from theirs.
        is_odd = small.glyph.size < 0.9 * size or other.glyph.font.is_math or other.glyph.text in _ACCENTS
        base = large if small.glyph.size < 0.9 * size else self.main
        rise = base.baseline - (small if base is large else other).middle
        return is_odd and -0.35 * size < rise < 0.95 * size

    def add(self, glyphs: list[_Placed]) -> None:
        for each in glyphs:
            self.start, self.end = min(self.start, each.start), max(self.end, each.end)
            is_letter = each.glyph.text.isalnum()
            if is_letter and (
                each.glyph.size > 1.05 * self.main.glyph.size or not self.main.glyph.text.isalnum()
            ):
                self.main = each
        self.glyphs += glyphs


def lines_of(glyphs: list[Glyph]) -> list[Line]:
    by_angle = defaultdict(list)
    for order, glyph in enumerate(glyphs):
        by_angle[glyph.angle].append(_placed(glyph, order))
    lines = [_line(piece) for alike in by_angle.values() for piece in _merged(_pieces(alike))]
    return sorted(lines, key=lambda line: line.order)


def _placed(glyph: Glyph, order: int) -> _Placed:
    cos, sin = math.cos(math.radians(glyph.angle)), math.sin(math.radians(glyph.angle))
    centre = glyph.cell.x * cos + glyph.cell.y * sin
    half = (abs(glyph.cell.width * cos) + abs(glyph.cell.height * sin)) / 2
    baseline = glyph.origin[1] * cos - glyph.origin[0] * sin
    return _Placed(
        glyph, order, centre - half, centre + half, baseline, glyph.ink.y * cos - glyph.ink.x * sin
    )


def _pieces(glyphs: list[_Placed]) -> list[_Piece]:
    pieces: list[_Piece] = []
    for glyph in glyphs:
        if not (pieces and pieces[-1].is_level_with(glyph) and pieces[-1].gap(glyph) < _LINE_GAP):
            pieces.append(_Piece(glyph, glyph.start, glyph.end))
        pieces[-1].add([glyph])
    return pieces


def _merged(pieces: list[_Piece]) -> list[_Piece]:
    """Some programs write a line's bold words, or its scripts, after all the rest."""
    band = max(piece.main.glyph.size for piece in pieces)
    by_band: dict[int, list[_Piece]] = defaultdict(list)
    merged = []
    for piece in sorted(pieces, key=lambda piece: piece.start):
        place = int(piece.main.baseline // band)
        nearby = (other for step in (0, -1, 1) for other in reversed(by_band[place + step][-40:]))
        if left := next((other for other in nearby if _are_one_line(other, piece)), None):
            left.add(piece.glyphs)
        else:
            by_band[place].append(piece)
            merged.append(piece)
    return merged


def _are_one_line(left: _Piece, right: _Piece) -> bool:
    sizes = sorted((left.main.glyph.size, right.main.glyph.size))
    gap = (right.start - left.end) / sizes[0]
    return gap < _NEAR_GAP and sizes[1] < 2.2 * sizes[0] and left.is_level_with(right.main)


def _line(piece: _Piece) -> Line:
    glyphs = _without_repeats(piece.glyphs)
    directions = [_direction(each.glyph.text) for each in glyphs]
    is_right_to_left = directions.count("R") > directions.count("L")
    is_shuffled = "R" in directions or any(b.order != a.order + 1 for a, b in pairwise(piece.glyphs))
    if is_shuffled:
        glyphs.sort(key=lambda each: each.start + each.end)
    glyphs = _with_accents(glyphs)
    spaced: list[_Placed | None] = []
    reach = -math.inf
    for before, glyph in zip([None, *glyphs], glyphs, strict=False):
        if before and _has_space(before, glyph, glyph.start - reach):
            spaced.append(None)
        spaced.append(glyph)
        reach = max(reach, glyph.end)
    if "R" in directions:
        spaced = _in_logical_order(spaced, is_right_to_left)
    order = min(each.order for each in glyphs)
    return Line(_words(spaced), order, piece.main.glyph.angle == 0, is_right_to_left)


def _without_repeats(glyphs: list[_Placed]) -> list[_Placed]:
    """Text is made bold, or given a shadow, by being drawn twice."""
    kept, starts = [], defaultdict[str, list[_Placed]](list)
    for each in glyphs:
        near = min(0.15 * each.glyph.size, (each.end - each.start) / 3)
        alike = starts[each.glyph.text]
        if not any(abs(o.start - each.start) < near > abs(o.baseline - each.baseline) for o in alike[-50:]):
            alike.append(each)
            kept.append(each)
    return kept


def _with_accents(glyphs: list[_Placed]) -> list[_Placed]:
    """TeX draws an accent as a glyph of its own, over its letter. A vowel sign belongs to its letter too."""
    kept = []
    for place, each in enumerate(glyphs):
        text, centre = each.glyph.text, (each.start + each.end) / 2
        is_mark = unicodedata.category(text[0]) == "Mn" and unicodedata.name(text[0], "")[:6] in _MARKED
        if is_mark or text in _ACCENTS:
            near = (other for other in glyphs[max(0, place - 2) : place + 3] if other.glyph.text[0].isalpha())
            bases = [o for o in near if o.start <= centre <= o.end and o.glyph.text not in _ACCENTS]
            if bases:
                base = bases[0].glyph
                base.text = base.text.replace("\u0131", "i") + _ACCENTS.get(text, text)
                if bases[0].order == each.order + 1:
                    base.space_before = each.glyph.space_before
                    bases[0].order = each.order
                continue
        kept.append(each)
    return kept


def _has_space(left: _Placed, right: _Placed, gap: float) -> bool:
    gap /= max(left.glyph.size, right.glyph.size)
    if "R" in map(_direction, (left.glyph.text, right.glyph.text)):
        # The boxes of joined letters do not always meet.
        return gap > _WORD_GAP * (1 if left.glyph.space_before or right.glyph.space_before else 1.4)
    if not 0 < right.order - left.order <= 2:
        return gap > _WORD_GAP
    least = {"printed": -0.1, "guessed": 0.08}.get(right.glyph.space_before, _NEAR_GAP)
    return gap > least


def _direction(text: str) -> str:
    """It is L or R for a letter, N for a digit, and empty for anything else."""
    return {"L": "L", "R": "R", "AL": "R", "EN": "N", "AN": "N"}.get(unicodedata.bidirectional(text[0]), "")


def _in_logical_order(shown: list[_Placed | None], is_right_to_left: bool) -> list[_Placed | None]:
    """Undoes Unicode's bidirectional algorithm, for one level of nesting. None is a space."""
    kinds = "".join(
        " " if each is None else _direction(each.glyph.text) or ("." if each.glyph.text in ".,:/-" else "?")
        for each in shown
    )
    result = list(shown)
    for stretch in re.finditer(".+" if is_right_to_left else "R(?:[^L]*R)?", kinds):
        start, end = stretch.span()
        for island in re.finditer(r"N*L(?:[^R]*[LN])?|N+(?:\.N+)*", stretch[0]):
            first, last = start + island.start(), start + island.end()
            result[first:last] = result[first:last][::-1]
        result[start:end] = result[start:end][::-1]
    return result


def _words(spaced: list[_Placed | None]) -> list[Word]:
    words, is_attached = [], False
    for style, group in groupby(spaced, _style):
        if style and (placed := [each for each in group if each]):
            first = placed[0]
            box = around(map(_box, placed))
            text = _plain("".join(each.glyph.text for each in placed))
            glyph = first.glyph
            words.append(
                Word(text, box, glyph.font, glyph.size, first.baseline, is_attached, link=glyph.link)
            )
        is_attached = style is not None
    return words


def _style(each: _Placed | None) -> object:
    if each is None:
        return None
    glyph = each.glyph
    return glyph.font, round(glyph.size), round(each.baseline) if not glyph.angle % 90 else 0, glyph.link


def _box(each: _Placed) -> Box:
    """It has the same height for every letter of a font, whatever the font says of its own."""
    glyph = each.glyph
    if glyph.angle:
        return glyph.ink
    if abs(each.baseline - 0.3 * glyph.size - each.middle) > 0.6 * glyph.size:
        return glyph.ink
    return Box(
        each.start, each.baseline - _ASCENT * glyph.size, each.end, each.baseline + _DESCENT * glyph.size
    )


def _plain(text: str) -> str:
    """Ligatures and Arabic's presentation forms become their letters, so that a search finds them."""
    # pdfium gives a character beyond 16 bits as two halves.
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    letters = _PRESENTATION_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), whole)
    return unicodedata.normalize("NFC", _SIZE_VARIANT.sub("", letters))
