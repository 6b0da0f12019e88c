"""Reads the text layer of a page that pdfium has open."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import cast

import numpy as np
import pypdfium2

from foveal.media import pdf_page
from foveal.media.layer.fields import fields_of
from foveal.media.layer.glyphs import Glyph, Projection, glyphs_of
from foveal.media.layer.lines import lines_of
from foveal.media.layer.visibility import shown_glyphs
from foveal.media.layer.words import Font, Grey, Line, TextLayer, Turn, Word
from foveal.utils.boxes import Box

_INK_CONTRAST = 60  # of 255
_FIELD_FONT = Font("form field")
_FIELD_POINTS = 10


def read_layer(page: pypdfium2.PdfPage, view: pdf_page.View, scale: float) -> TextLayer:
    """The view has `scale` pixels for a point."""
    draw = partial(pdf_page.draw, page, view)
    pixels = draw()
    height, width = pixels.shape[:2]
    projection = Projection(page, *view.page_size)
    with closing(page.get_textpage()) as text:
        glyphs, background = shown_glyphs(page, glyphs_of(page, text, projection), pixels, draw)
    angles = Counter(glyph.angle for glyph in glyphs if glyph.angle % 90 == 0)
    turn = cast(Turn, angles.most_common(1)[0][0] if angles else 0)
    for glyph in glyphs if turn else ():
        _turn(glyph, turn, width, height)
    background = np.rot90(background, turn // 90).copy()
    lines = lines_of(glyphs)
    for line in lines:
        _mark_struck(line, background)
    for box, value in fields_of(page, projection):
        box = box.turned(turn, width, height)
        lines += _field_lines(box, value, background, _FIELD_POINTS * scale, len(glyphs) + len(lines))
    return TextLayer(lines, np.ascontiguousarray(np.rot90(pixels, turn // 90)), background, turn, scale)


def _turn(glyph: Glyph, turn: int, width: int, height: int) -> None:
    glyph.ink = glyph.ink.turned(turn, width, height)
    glyph.cell = glyph.cell.turned(turn, width, height)
    glyph.origin = Box(*glyph.origin, *glyph.origin).turned(turn, width, height)[:2]
    glyph.angle = (glyph.angle - turn) % 360


def _mark_struck(line: Line, background: Grey) -> None:
    """A line that goes on far past the text is a chart's or a table's, and strikes nothing out."""

    def is_crossed(left: float, right: float) -> bool:
        top, bottom = line.baseline - 0.6 * line.size, line.baseline - 0.05 * line.size
        band = background[Box(left, top, right, bottom).slices].astype(np.int16)
        if len(band) < 3 or not band.size:
            return False
        is_ink = (abs(band - band[0]) > _INK_CONTRAST) & (abs(band - band[-1]) > _INK_CONTRAST)
        return bool(is_ink.mean(axis=1).max() > 0.75)

    shades = background[line.box.slices]
    if not line.is_upright or not shades.size or np.ptp(shades) < _INK_CONTRAST:
        return
    left, _, right, _ = line.box
    if not (
        is_crossed(left - 2 * line.size, left - line.size)
        or is_crossed(right + line.size, right + 2 * line.size)
    ):
        for word in line.words:
            word.is_struck = not word.font.is_math and is_crossed(word.box.left, word.box.right)


def _field_lines(box: Box, value: str, background: Grey, size: float, order: int) -> Iterator[Line]:
    """The file does not tell where each word stands, so they are spread over the field's ink."""
    is_box = value in "☐☒"
    inner = box if is_box else box.grown(-size / 6, -size / 8)
    shades = background[inner.slices]
    if not shades.size or np.ptp(shades) < _INK_CONTRAST:
        return
    is_ink = abs(shades - np.median(shades)) > _INK_CONTRAST / 2
    rows, columns = np.flatnonzero(is_ink.any(axis=1)), np.flatnonzero(is_ink.any(axis=0))
    ink = Box(*map(float, (columns[0], rows[0], columns[-1], rows[-1]))).moved(inner.left, inner.top)
    shades[:] = np.median(shades)  # It is now no ink without words.
    step = ink.width / len(texts := value.split())
    words = [
        Word(text, Box(left, ink.top, left + step, ink.bottom), _FIELD_FONT, size, ink.y + 0.3 * size)
        for place, text in enumerate(texts)
        for left in [ink.left + place * step]
    ]
    yield Line(words, order)
