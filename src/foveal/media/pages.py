"""A document, which is a PDF or a TIFF, as one image for each page; and the choice of pages."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from foveal.errors import MediaError, RequestError
from foveal.media import tiff
from foveal.media.blobs import Blob, FileBlob
from foveal.media.errors import blaming_input, excerpt
from foveal.media.formats import HEAD_BYTES, IMAGE_FORMATS, require_format
from foveal.media.image import DeferredImage, Image, open_image
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour
from foveal.media.sources import MediaAccess, is_encoded_source, open_blob

PAGED_FORMATS = ("PDF", "TIFF")
_MAX_SELECTION_LENGTH = 4096  # characters, as the search for dashes is quadratic in white space
_RANGE = re.compile(r"([0-9]{1,9})?(-)?([0-9]{1,9})?")


@dataclass(frozen=True)
class Page(DeferredImage):
    path: Path
    number: int  # from 1
    password: str | None = field(default=None, repr=False)

    def open(self, access: MediaAccess, background: Colour) -> Image:
        blob = open_blob(self.path, access, "image")
        return _open_page(blob, self.number, self.password, access, background)


def pages_of(path: Path, password: str | None = None, limits: MediaLimits | None = None) -> list[Page]:
    with blaming_input(f"cannot read {excerpt(path)}"):
        blob = FileBlob(path.resolve())
    count = count_pages(blob, password, limits or MediaLimits())
    return [Page(path, number, password) for number in range(1, count + 1)]


def page_ranges(selection: str) -> list[tuple[int, int | None]]:
    """The first and last page of each range in "1-3,7,9-". Raises RequestError for anything else."""
    if len(selection) > _MAX_SELECTION_LENGTH:
        raise RequestError(
            f"pages may have at most {_MAX_SELECTION_LENGTH:,} characters: use ranges, as in 1-3,7,9-",
            "pages",
        )
    text = re.sub(r"\s*[-\u2010-\u2015\u2212]\s*", "-", selection)
    ranges = []
    for part in re.findall(r"[^\s,;]+", text) or [""]:
        start, dash, end = match.groups() if (match := _RANGE.fullmatch(part)) else (None, None, None)
        first = int(start or 1)
        last = int(end) if end else None if dash else first
        if not (start or end) or (end and not dash) or first < 1 or (last is not None and last < first):
            raise RequestError(
                f"cannot read the pages {excerpt(selection)!r}: give numbers from 1 and rising ranges, "
                "as in 1-3,7,9-",
                "pages",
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


def images_in_file(
    source: object,
    access: MediaAccess,
    selection: str | None,
    password: str | None,
    option: str = 'media_io_kwargs={"pdf": {"pages": "%s"}}',
) -> list[object]:
    """A source for each chosen page of a document, or for the one image that any other file holds.

    `option` shows how the caller chooses pages.
    """
    if isinstance(source, Page):
        return [source]
    if not is_encoded_source(source):
        raise MediaError(f"a file must be base64, bytes, a path or a URL, not {type(source).__name__}")
    blob = open_blob(source, access, "image")
    if require_format(blob.read(HEAD_BYTES), ("PDF", *IMAGE_FORMATS)) not in PAGED_FORMATS:
        return [blob]
    count, limit = count_pages(blob, password, access.limits), access.limits.max_pages
    numbers = chosen_pages(selection, count)
    if not numbers:
        raise MediaError(
            f"it ends at page {count}, so it has none of the pages {excerpt(selection)}", "pages"
        )
    if len(numbers) > limit:
        raise MediaError(
            f"{len(numbers):,} pages exceed the limit of {limit:,} (max_pages); choose some with "
            + option % f"1-{limit}"
        )
    return [SentPage(blob, number, password) for number in numbers]


@dataclass(frozen=True)
class SentPage(DeferredImage):
    """A page of a file that a client sent."""

    blob: Blob
    number: int
    password: str | None = field(repr=False)

    def open(self, access: MediaAccess, background: Colour) -> Image:
        return _open_page(self.blob, self.number, self.password, access, background, checked=True)


def count_pages(blob: Blob, password: str | None, limits: MediaLimits) -> int:
    if not _is_pdf(blob):
        return tiff.count_pages(blob)
    from foveal.media import pdf  # the engine runs without pdfium until it meets a PDF

    return pdf.count_pages(blob, password, limits)


def _open_page(
    blob: Blob,
    number: int,
    password: str | None,
    access: MediaAccess,
    background: Colour,
    checked: bool = False,
) -> Image:
    """A `checked` page has its pictures held to the limits."""
    if not _is_pdf(blob):
        return open_image(tiff.PageBlob(blob, number), access, background=background)
    from foveal.media import pdf

    image = pdf.PageImage(blob, number, password, access.limits, background)
    if checked:
        image.check_pictures()
    return image


def _is_pdf(blob: Blob) -> bool:
    return require_format(blob.read(HEAD_BYTES), PAGED_FORMATS) == "PDF"
