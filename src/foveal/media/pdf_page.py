"""What is done with an open page of a PDF. All of it runs in a child process."""

import math
import re
from contextlib import closing
from statistics import median
from typing import NamedTuple

import numpy as np
import pypdfium2
from pypdfium2 import raw

from foveal.errors import MediaError
from foveal.media.errors import excerpt
from foveal.media.pixels import Colour, Pixels

_TINY_SIDE, _SMALL_SIDE, _TINY_LINE = 100, 400, 4.5  # in points
_SMALL_AREA = 240_000  # in square points: just under half of a Letter or A4 sheet
_SCAN_SHARE = 0.25  # of a page, which the pictures of a scan cover at least
_MAX_DEPTH = 64
_MAX_CHARACTERS_CHECKED, _MAX_FONTS_NAMED = 20_000, 3
_DYNAMIC_FORM = "the PDF is a dynamic XFA form, which only Adobe Reader can show"


class Survey(NamedTuple):
    size: tuple[float, float]  # in points
    is_tiny: bool
    scan_scale: float  # pixels to the point, of a scan on a small page; else 0
    doubts: tuple[str, ...]


class View(NamedTuple):
    """A window on the drawn page. All is in pixels."""

    page_size: tuple[int, int]
    corner: tuple[int, int]
    size: tuple[int, int]
    background: Colour


def survey(page: pypdfium2.PdfPage) -> Survey:
    doubts = []
    if page.pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        if len(page.pdf) == 1:
            raise MediaError(f"{_DYNAMIC_FORM}; print it to a new PDF there")
        doubts.append(f"{_DYNAMIC_FORM}, so the page may lack what was filled in")
    with closing(page.get_textpage()) as text:
        if fonts := _missing_fonts(text):
            names = ", ".join(fonts[:_MAX_FONTS_NAMED])
            doubts.append(
                f"some text is not drawn, since its font is not in the PDF; install {names} or another "
                "font for that script, such as Noto's"
            )
        is_tiny = _is_tiny(max(page.get_size()), text)
    return Survey(page.get_size(), is_tiny, _scan_scale(page), tuple(doubts))


def draw(page: pypdfium2.PdfPage, view: View) -> Pixels:
    (left, top), (width, height) = view.corner, view.size
    with closing(pypdfium2.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)) as bitmap:
        bitmap.fill_rect((*view.background, 255), 0, 0, width, height)
        area = (bitmap, page, -left, -top, *view.page_size, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*area)
        raw.FPDF_FFLDraw(page.formenv, *area)
        pixels = bitmap.to_numpy()
    blue = pixels[..., 0].copy()
    pixels[..., 0], pixels[..., 2] = pixels[..., 2], blue
    return np.ascontiguousarray(pixels)


def text_in_one_line(page: pypdfium2.PdfPage) -> str:
    with closing(page.get_textpage()) as text:
        return " ".join(re.sub("[\x02\ufffe]\\s*", "", text.get_text_range()).split())


def picture_sizes(page: pypdfium2.PdfPage) -> set[tuple[int, int]]:
    return {picture.get_px_size() for picture in _pictures(page)}


def _pictures(page: pypdfium2.PdfPage) -> list[pypdfium2.PdfImage]:
    return list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], max_depth=_MAX_DEPTH))


def _scan_scale(page: pypdfium2.PdfPage) -> float:
    """A scan that is saved with too high a resolution has a small page. It may be in strips, or in layers."""
    if (page_area := math.prod(page.get_size())) >= _SMALL_AREA:
        return 0.0
    areas = [(math.prod(picture.get_px_size()), _area(picture)) for picture in _pictures(page)]
    covered = 0.0
    for density, area in sorted(((pixels / area, area) for pixels, area in areas if area > 0), reverse=True):
        if (covered := covered + area) >= _SCAN_SHARE * page_area:
            return math.sqrt(density)
    return 0.0


def _area(item: pypdfium2.PdfObject | None) -> float:
    """A picture is a unit square, which its own matrix scales, and then those of the forms around it."""
    area = 1.0
    while item is not None:
        matrix = item.get_matrix()
        area, item = area * abs(matrix.a * matrix.d - matrix.b * matrix.c), item.container
    return area


def _is_tiny(side: float, text: pypdfium2.PdfTextPage) -> bool:
    """Such a page is measured in a larger unit than the point, which pdfium does not report."""
    if not _TINY_SIDE <= side < _SMALL_SIDE:
        return side < _TINY_SIDE
    boxes = (text.get_charbox(index, loose=True) for index in _characters(text))
    sizes = [size for left, low, right, top in boxes if (size := max(top - low, right - left))]
    return bool(sizes) and median(sizes) < _TINY_LINE


def _missing_fonts(text: pypdfium2.PdfTextPage) -> list[str]:
    """Those that are not embedded, and whose stand-in lacks a letter. pdfium's own fonts cover ASCII."""
    missing: dict[str, None] = {}
    for index in _characters(text):
        code = raw.FPDFText_GetUnicode(text, index)
        if 127 < code < 0x110000 and chr(code).isalnum() and (run := text.get_textobj(index)):
            font = run.get_font()
            is_drawn = raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
            is_checked = is_drawn and not font.is_embedded
            if (
                is_checked
                and raw.FPDFGlyphPath_CountGlyphSegments(raw.FPDFFont_GetGlyphPath(font, code, 1)) < 1
            ):
                missing[excerpt(font.get_base_name(), 60)] = None
    return list(missing)


def _characters(text: pypdfium2.PdfTextPage) -> range:
    return range(min(text.count_chars(), _MAX_CHARACTERS_CHECKED))
