"""The pages of a PDF file, each as an image. pdfium draws them."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pypdfium2

from foveal.errors import MediaError
from foveal.media.blobs import Blob, FileBlob, digest_of
from foveal.media.cancellation import check_cancelled
from foveal.media.errors import blaming_input
from foveal.media.image import DeferredImage, Image
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour, Pixels, flatten
from foveal.media.sources import MediaAccess, open_blob

_DPI, _POINTS_PER_INCH = 200, 72
_MAX_PIXELS, _MAX_SIDE = 4_000_000, 8192  # A4 and Letter just fit; a poster is drawn coarser
_PDFIUM = threading.Lock()  # no two threads may be in it at once, even for different documents


@dataclass(frozen=True)
class PdfPage(DeferredImage):
    path: Path
    number: int  # from 1

    def open(self, access: MediaAccess, background: Colour) -> Image:
        return PageImage(open_blob(self.path, access, "image"), self.number, None, access.limits, background)


def pages_of(path: Path) -> list[PdfPage]:
    with blaming_input("cannot read the PDF"), _document(FileBlob(path.resolve()), None) as document:
        return [PdfPage(path, number) for number in range(1, len(document) + 1)]


def count_pages(blob: Blob, password: str | None) -> int:
    with blaming_input("cannot read the PDF"), _document(blob, password) as document:
        return len(document)


class PageImage(Image):
    def __init__(
        self, blob: Blob, number: int, password: str | None, limits: MediaLimits, background: Colour
    ) -> None:
        self._blob, self._number, self._password, self._background = blob, number, password, background
        max_pixels = min(_MAX_PIXELS, limits.max_pixels)
        self._drawn: Pixels | None = None
        with self._page() as page:
            width, height = page.get_size()
            wanted = _DPI / _POINTS_PER_INCH
            longest = min(_MAX_SIDE, max_pixels)  # a strip is still one pixel high
            scale = min(wanted, math.sqrt(max_pixels / (width * height)), longest / max(width, height))
        self._scale = scale
        self.width, self.height = max(1, int(width * scale)), max(1, int(height * scale))
        if scale < wanted:
            self.notes = (f"the page is large, so it is drawn at {scale * _POINTS_PER_INCH:.0f} dpi",)

    def digest(self) -> bytes:
        # Hashing the file would read all of a book for each of its pages.
        self._drawn = self.decode()
        return digest_of("pixels", self.width, self.height, self._drawn.data)

    def decode(self) -> Pixels:
        drawn, self._drawn = self._drawn, None
        if drawn is not None:
            return drawn
        check_cancelled()
        paper = (*self._background, 255)
        with self._page() as page, closing(page.render(scale=self._scale, fill_color=paper)) as bitmap:
            # Its size is rounded up, and the planned one down, to stay within the bound.
            return flatten(bitmap.to_pil().crop((0, 0, self.width, self.height)), self._background)

    def text_layer(self) -> str:
        """In one line, with the words that a line break divided joined again."""
        with self._page() as page, closing(page.get_textpage()) as text:
            return " ".join(re.sub("[\x02\ufffe]\\s*", "", text.get_text_range()).split())

    @contextmanager
    def _page(self) -> Iterator[pypdfium2.PdfPage]:
        with (
            blaming_input(f"cannot read page {self._number} of the PDF"),
            _document(self._blob, self._password) as document,
        ):
            document.init_forms()  # or filled-in fields would be blank
            with closing(document[self._number - 1]) as page:
                yield page


@contextmanager
def _document(blob: Blob, password: str | None) -> Iterator[pypdfium2.PdfDocument]:
    """Closes all that it opens under the lock, where the collector would do so on any thread."""
    with blob.open() as file, _PDFIUM:
        try:
            document = pypdfium2.PdfDocument(file, password)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise MediaError(
                    "the PDF's password is wrong" if password else "the PDF needs a password"
                ) from None
            raise
        with closing(document):
            yield document
