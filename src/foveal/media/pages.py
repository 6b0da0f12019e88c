"""A document, which is a PDF or a TIFF, as one image for each page; and the choice of pages."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from foveal.errors import MediaError, RequestError
from foveal.media import pdf
from foveal.media.blobs import Blob, FileBlob
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import HEAD_BYTES, require_format
from foveal.media.image import DeferredImage, Image, open_tiff_frame
from foveal.media.image_readers import tiff_frames
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour
from foveal.media.sources import MediaAccess, open_blob

DOCUMENT_FORMATS = ("PDF", "TIFF")
_RANGE = re.compile(r"([0-9]{1,9})?(-)?([0-9]{1,9})?")


@dataclass(frozen=True)
class Page(DeferredImage):
    path: Path
    number: int  # from 1
    password: str | None = field(default=None, repr=False)

    def open(self, access: MediaAccess, background: Colour) -> Image:
        blob = open_blob(self.path, access, "image")
        return _open_page(blob, self.number, self.password, access.limits, background)


def pages_of(path: Path, password: str | None = None) -> list[Page]:
    with blaming_input(f"cannot read {excerpt(path)}"):
        blob = FileBlob(path.resolve())
    return [Page(path, number, password) for number in range(1, _count_pages(blob, password) + 1)]


def page_ranges(selection: str) -> list[tuple[int, int | None]]:
    """The first and last page of each range in "1-3,7,9-". Raises RequestError for anything else."""
    text = re.sub(r"\s*[-\u2010-\u2015\u2212]\s*", "-", selection)
    ranges = []
    for part in re.findall(r"[^\s,;]+", text) or [""]:
        start, dash, end = match.groups() if (match := _RANGE.fullmatch(part)) else (None, None, None)
        first = int(start or 1)
        last = int(end) if end else None if dash else first
        if not (start or end) or (end and not dash) or first < 1 or (last is not None and last < first):
            raise RequestError(
                f"cannot read the pages {excerpt(selection)!r}: give numbers from 1 and rising ranges, "
                "as in 1-3,7,9-"
            )
        ranges.append((first, last))
    return ranges


def chosen_pages(selection: str | None, count: int) -> list[int]:
    """In the document's order, each once. Pages past its end are left out."""
    chosen: list[int] = []
    for first, last in sorted(
        [(1, None)] if selection is None else page_ranges(selection), key=lambda r: r[0]
    ):
        chosen += range(max(first, chosen[-1] + 1 if chosen else 1), min(last or count, count) + 1)
    return chosen


def _count_pages(blob: Blob, password: str | None) -> int:
    if require_format(blob.read(HEAD_BYTES), DOCUMENT_FORMATS) == "PDF":
        return pdf.count_pages(blob, password)
    return len(tiff_frames(blob))


def _open_page(
    blob: Blob, number: int, password: str | None, limits: MediaLimits, background: Colour
) -> Image:
    if require_format(blob.read(HEAD_BYTES), DOCUMENT_FORMATS) == "PDF":
        return pdf.PageImage(blob, number, password, limits, background)
    frames = tiff_frames(blob)
    if not 1 <= number <= len(frames):
        raise MediaError(f"cannot read page {number} of the TIFF, which has {len(frames)}")
    return open_tiff_frame(blob, limits, background, frames[number - 1])
