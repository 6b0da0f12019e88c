"""The pages of a PDF file, each as an image. pdfium draws them."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import median

import pypdfium2
from pypdfium2 import raw

from foveal.errors import MediaError
from foveal.media.blobs import Blob, digest_of
from foveal.media.errors import blaming_input, excerpt
from foveal.media.image import Image
from foveal.media.limits import DecodeClock, MediaLimits
from foveal.media.pdfium import open_document
from foveal.media.pixels import Colour, Pixels, flatten

_DPI, _POINTS_PER_INCH = 200, 72
_MAX_PIXELS, _MAX_SIDE = 4_000_000, 8192  # A4 and Letter just fit; a poster is drawn coarser
_USUAL_SIDE = 11 * _DPI
_TINY_SIDE, _SMALL_SIDE, _TINY_LINE = 100, 400, 4.5  # in points
_MAX_CHARACTERS_CHECKED, _MAX_FONTS_NAMED = 20_000, 3
_DYNAMIC_FORM = "the PDF is a dynamic XFA form, which only Adobe Reader can show"


def count_pages(blob: Blob, password: str | None) -> int:
    with blaming_input("cannot read the PDF"), open_document(blob, password) as document:
        return len(document)


class PageImage(Image):
    def __init__(
        self, blob: Blob, number: int, password: str | None, limits: MediaLimits, background: Colour
    ) -> None:
        self._blob, self._number, self._password = blob, number, password
        self._limits, self._background = limits, background
        with self._page() as page, closing(page.get_textpage()) as text:
            if page.pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                if len(page.pdf) == 1:
                    raise MediaError(f"{_DYNAMIC_FORM}; print it to a new PDF there")
                self.notes += (f"{_DYNAMIC_FORM}, so the page may lack what was filled in",)
            width, height = page.get_size()
            is_tiny = _is_tiny(max(width, height), text)
            if fonts := _missing_fonts(text):
                names = ", ".join(fonts[:_MAX_FONTS_NAMED])
                self.notes += (
                    f"some text is not drawn, since its font is not in the PDF; install {names} or another "
                    "font for that script, such as Noto's",
                )
        max_pixels, usual = min(_MAX_PIXELS, limits.max_pixels), _DPI / _POINTS_PER_INCH
        longest = min(_USUAL_SIDE if is_tiny else _MAX_SIDE, max_pixels)  # a strip is still one pixel high
        scale = min(math.sqrt(max_pixels / (width * height)), longest / max(width, height))
        self._scale = scale = scale if is_tiny else min(scale, usual)
        self.width, self.height = max(1, int(width * scale)), max(1, int(height * scale))
        if scale < usual:
            self.notes += (f"the page is large, so it is drawn at {scale * _POINTS_PER_INCH:.0f} dpi",)

    def digest(self) -> bytes:
        return digest_of("PDF page", self._blob.sha256, self._number, self._scale, self._background)

    def decode(self) -> Pixels:
        with self._page() as page:
            # Its size is rounded up, and the planned one down, to stay within the bound.
            width, height = (math.ceil(side * self._scale) for side in page.get_size())
            with closing(pypdfium2.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)) as bitmap:
                bitmap.fill_rect((*self._background, 255), 0, 0, width, height)
                _draw(page, bitmap, DecodeClock(self._limits, f"drawing page {self._number}"))
                picture = bitmap.to_pil().crop((0, 0, self.width, self.height))
        return flatten(picture, self._background)

    def text_layer(self) -> str:
        """In one line, with the words that a line break divided joined again."""
        with self._page() as page, closing(page.get_textpage()) as text:
            return " ".join(re.sub("[\x02\ufffe]\\s*", "", text.get_text_range()).split())

    def check_pictures(self) -> None:
        """Holds the pictures on the page to the limits on any other. pdfium decodes them whole."""
        with self._page() as page:
            for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], max_depth=64):
                self._limits.check_pixels(*(max(1, side) for side in picture.get_px_size()))

    @contextmanager
    def _page(self) -> Iterator[pypdfium2.PdfPage]:
        with (
            blaming_input(f"cannot read page {self._number} of the PDF"),
            open_document(self._blob, self._password) as document,
            closing(document[self._number - 1]) as page,
        ):
            yield page


def _draw(page: pypdfium2.PdfPage, bitmap: pypdfium2.PdfBitmap, clock: DecodeClock) -> None:
    """As `page.render` does, but in steps, between which it can be stopped."""
    area = (bitmap, page, 0, 0, bitmap.width, bitmap.height, 0, raw.FPDF_ANNOT)
    pause = raw.IFSDK_PAUSE(version=1)
    pause.NeedToPauseNow = type(pause.NeedToPauseNow)(lambda _: True)
    try:
        status = raw.FPDF_RenderPageBitmap_Start(*area, pause)
        while status == raw.FPDF_RENDER_TOBECONTINUED:
            clock.check()
            status = raw.FPDF_RenderPage_Continue(page, pause)
    finally:
        raw.FPDF_RenderPage_Close(page)
    if status != raw.FPDF_RENDER_DONE:
        raise pypdfium2.PdfiumError("it could not be drawn")
    raw.FPDF_FFLDraw(page.formenv, *area)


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
