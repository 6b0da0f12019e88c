"""What is done with an open page of a PDF. All of it runs in a child process."""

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
_MAX_CHARACTERS_CHECKED, _MAX_FONTS_NAMED = 20_000, 3
_DYNAMIC_FORM = "the PDF is a dynamic XFA form, which only Adobe Reader can show"


class Survey(NamedTuple):
    size: tuple[float, float]  # in points
    is_tiny: bool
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
        return Survey(page.get_size(), _is_tiny(max(page.get_size()), text), tuple(doubts))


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
    return {picture.get_px_size() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], max_depth=64)}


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
