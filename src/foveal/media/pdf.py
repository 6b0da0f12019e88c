"""The pages of a PDF file, each as an image. pdfium draws them, in a child process."""

import math
from collections.abc import Callable
from typing import TypeVar

from foveal.media import pdf_damage, pdf_page, pdfium
from foveal.media.blobs import Blob, digest_of
from foveal.media.children import call_in_child
from foveal.media.image import Box, Image
from foveal.media.layer.reader import read_layer
from foveal.media.layer.words import TextLayer
from foveal.media.limits import MediaLimits
from foveal.media.pdf_page import View
from foveal.media.pixels import Colour, Pixels

_DPI, _POINTS_PER_INCH = 200, 72
_MAX_PIXELS, _MAX_SIDE = 4_000_000, 8192  # A4 and Letter just fit; a poster is drawn coarser
_USUAL_SIDE = 11 * _DPI
_Result = TypeVar("_Result")


def count_pages(blob: Blob, password: str | None, limits: MediaLimits) -> int:
    key = pdfium.Key(blob.version(), password)
    return call_in_child(pdfium.page_count, blob, key, limits=limits, work="reading the PDF")


class PageImage(Image):
    def __init__(
        self, blob: Blob, number: int, password: str | None, limits: MediaLimits, background: Colour
    ) -> None:
        self._blob, self._number, self._password = blob, number, password
        self._limits, self._background = limits, background
        (width, height), is_tiny, scan_scale, doubts = self._on_page(pdf_page.survey)
        self.notes = self.doubts = doubts + self._in_child(pdf_damage.doubts)
        max_pixels, usual = min(_MAX_PIXELS, limits.max_pixels), _DPI / _POINTS_PER_INCH
        longest = min(_USUAL_SIDE if is_tiny else _MAX_SIDE, max_pixels)  # a strip is still one pixel high
        scale = min(math.sqrt(max_pixels / (width * height)), longest / max(width, height))
        self._scale = scale = scale if is_tiny else min(scale, max(usual, scan_scale))
        self.width, self.height = max(1, int(width * scale)), max(1, int(height * scale))
        # pdfium's size is rounded up, and the planned one down, to stay within the bound.
        page_size = math.ceil(width * scale), math.ceil(height * scale)
        self._view = View(page_size, (0, 0), (self.width, self.height), background)
        if scale < usual:
            self.notes += (f"the page is large, so it is drawn at {scale * _POINTS_PER_INCH:.0f} dpi",)

    def digest(self) -> bytes:
        return digest_of("PDF page", self._blob.sha256, self._number, self._scale, self._background)

    def decode(self) -> Pixels:
        return self._on_page(pdf_page.draw, self._view)

    def region(self, box: Box, longest_edge: int) -> Pixels:
        """Drawn afresh, so that small print is sharp."""
        (left, top, right, bottom), size = self._area_and_size(box, longest_edge)
        zoom, (width, height) = longest_edge / max(right - left, bottom - top), self._view.page_size
        page_size, corner = (
            (round(width * zoom), round(height * zoom)),
            (round(left * zoom), round(top * zoom)),
        )
        return self._on_page(pdf_page.draw, View(page_size, corner, size, self._background))

    def text_layer(self) -> str:
        """In one line, with the words that a line break divided joined again."""
        return self._on_page(pdf_page.text_in_one_line)

    def layer(self) -> TextLayer:
        return self._on_page(read_layer, self._view, self._scale)

    def check_pictures(self) -> None:
        """Holds the pictures on the page to the limits on any other. pdfium decodes them whole."""
        for width, height in self._on_page(pdf_page.picture_sizes):
            self._limits.check_pixels(max(1, width), max(1, height))

    def _on_page(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """`function(page, *arguments)` in a child process. It must close what it opens of the page."""
        result: _Result = self._in_child(pdfium.on_page, function, *arguments)
        return result

    def _in_child(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        task = pdfium.Key(self._blob.version(), self._password), self._number, *arguments
        work = f"drawing page {self._number}"
        return call_in_child(function, self._blob, *task, limits=self._limits, work=work)
