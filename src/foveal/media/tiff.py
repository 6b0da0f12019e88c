"""The pages of a TIFF file, each as a file of its own, and the shape of its pixels."""

import io
import mmap
import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO, cast

import PIL.Image
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from foveal.errors import MediaError
from foveal.media.blobs import Blob, digest_of
from foveal.media.cancellation import check_cancelled
from foveal.media.errors import blaming_input

Patches = tuple[tuple[int, bytes], ...]
"""Positions in a file, and the bytes to be read there instead."""

_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType
_SHORT = 3
_MAX_DIRECTORIES = 2**16  # page numbers have 16 bits
_MAX_STRETCH = 8  # a fax needs about 2; more than this is a wrong tag


def count_pages(blob: Blob) -> int:
    return len(_pages(blob))


class PageBlob(Blob):
    """The file as if it had this page alone. Pillow would pass through all the pages before it."""

    def __init__(self, whole: Blob, number: int) -> None:
        pages = _pages(whole)
        if not 1 <= number <= len(pages):
            raise MediaError(f"cannot read page {number} of the TIFF, which has {len(pages)}")
        self._whole, self._patches, self.size = whole, pages[number - 1], whole.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._whole.open() as file:
            yield cast(BinaryIO, _PatchedFile(file, self._patches))

    def _hash(self) -> bytes:
        return digest_of("TIFF page", self._whole.sha256, self._patches)


def shown_size(picture: PIL.Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    """`size`, which is upright, with square pixels. A fax has half as many rows to the inch as columns."""
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return size
    tags, (width, height) = picture.tag_v2, size
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        tallness = float(tags[Tag.XResolution]) / float(tags[Tag.YResolution])
        if size != (tags[Tag.ImageWidth], tags[Tag.ImageLength]) or tags.get(Tag.Orientation, 1) >= 5:
            tallness = 1 / tallness
        if 1.01 < tallness <= _MAX_STRETCH:
            return width, round(height * tallness)
        if 1.01 < 1 / tallness <= _MAX_STRETCH:
            return round(width / tallness), height
    return size


class _PatchedFile:
    def __init__(self, file: BinaryIO, patches: Patches) -> None:
        self._file, self._patches = file, patches

    def read(self, size: int = -1) -> bytes:
        start, data = self._file.tell(), self._file.read(size)
        for position, patch in self._patches:
            first, last = max(position, start), min(position + len(patch), start + len(data))
            if first < last:
                data = (
                    data[: first - start] + patch[first - position : last - position] + data[last - start :]
                )
        return data

    def getvalue(self) -> bytes | mmap.mmap:
        """What libtiff decodes. It goes to the directory that Pillow names, but first counts all others."""
        if isinstance(self._file, io.BytesIO):
            return self._file.getvalue()  # a copy would cost more than the counting
        view = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        for position, patch in self._patches:
            view[position : position + len(patch)] = patch
        return view

    def fileno(self) -> int:
        raise io.UnsupportedOperation  # or Pillow would hand libtiff the file as it is

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@lru_cache(maxsize=8)
def _known_pages(version: Hashable) -> list[Patches]:
    """Filled in by the caller, since a blob as the key would keep its bytes alive."""
    return []


def _pages(blob: Blob) -> list[Patches]:
    if not (pages := _known_pages(blob.version())):
        with blaming_input("cannot read the TIFF image"), blob.open() as file:
            found = list(_directories(file, blob.size))
        if not found:
            raise MediaError("the TIFF has no pages")
        pages[:] = [patches for patches, is_page in found if is_page] or [found[0][0]]
    return pages


def _directories(file: BinaryIO, size: int) -> Iterator[tuple[Patches, bool]]:
    """What makes each directory the file's only one, and whether it is a page."""
    head = file.read(16)
    order, is_big = "<" if head.startswith(b"II") else ">", b"+" in head[2:4]
    forms = ("Q", "Q", "HH8x4s4x") if is_big else ("I", "H", "HH4x4s")
    link, count, entry = (struct.Struct(order + form) for form in forms)
    [offset], seen, unread = link.unpack_from(head, link.size), set(), size
    while offset and offset not in seen:
        check_cancelled()
        seen.add(offset)
        if len(seen) > _MAX_DIRECTORIES:
            raise MediaError(f"the TIFF has more than {_MAX_DIRECTORIES:,} pages")
        as_first = (link.size, link.pack(offset))
        try:
            file.seek(min(offset, size))
            length = count.unpack(file.read(count.size))[0] * entry.size
            unread -= length  # directories do not overlap, so together they fit in the file
            entries = list(entry.iter_unpack(file.read(length if unread >= 0 else 1)))
            as_last = (file.tell(), bytes(link.size))
            [offset] = link.unpack(file.read(link.size))
        except struct.error:
            yield (as_first,), True  # It fails when it is opened, and the pages before it do not.
            return
        kinds = (
            struct.unpack_from(order + ("H" if form == _SHORT else "I"), value)[0]
            for tag, form, value in entries
            if tag == Tag.NewSubfileType
        )
        yield (as_first, as_last), not next(kinds, 0) & _THUMBNAIL_OR_MASK
