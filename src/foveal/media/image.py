"""An image from any source, as a viewer would show it. Opening only probes; `decode` makes the pixels."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageFile

from foveal.errors import MediaError
from foveal.media.arrays import Samples, channels_last, check_levels, is_array, to_pixels
from foveal.media.blobs import Blob, FileBlob, MemoryBlob, digest_of
from foveal.media.cancellation import check_cancelled
from foveal.media.errors import blaming_input
from foveal.media.formats import HEAD_BYTES, IMAGE_FORMATS, require_format
from foveal.media.image_readers import open_reader
from foveal.media.layer.words import TextLayer
from foveal.media.limits import MediaLimits
from foveal.media.orientation import exif_orientation, turn_upright, upright_size
from foveal.media.pixels import WHITE, Colour, Pixels, checked_colour, colour_notes, flatten, to_eight_bits
from foveal.media.sources import MediaAccess, is_encoded_source, open_blob
from foveal.media.tiff import shown_size

DEFAULT_MAX_TOKENS = "default_max_tokens"  # an option of media_io_kwargs.image
_REOPENABLE_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the picture's width and height."""


class Image(ABC):
    width: int
    height: int
    notes: tuple[str, ...] = ()
    """What the user should be told about how the image was read."""
    doubts: tuple[str, ...] = ()
    """Those of the notes which mean that the picture may lack what its file holds."""

    @abstractmethod
    def decode(self) -> Pixels:
        """[height, width, 3]: upright, opaque, C-contiguous, and the caller's to keep or change."""

    def region(self, box: Box, longest_edge: int) -> Pixels:
        """A part of the picture, at a size of its own."""
        area, size = self._area_and_size(box, longest_edge)
        return np.array(PIL.Image.fromarray(self.decode()).resize(size, PIL.Image.Resampling.LANCZOS, area))

    def _area_and_size(self, box: Box, longest_edge: int) -> tuple[Box, tuple[int, int]]:
        """The box in pixels, within the picture and at least one each way, and the size of its region."""
        left, right = _span(box[0], box[2], self.width)
        top, bottom = _span(box[1], box[3], self.height)
        zoom = longest_edge / max(right - left, bottom - top)
        size = max(1, round((right - left) * zoom)), max(1, round((bottom - top) * zoom))
        return (left, top, right, bottom), size

    def text_layer(self) -> str:
        """The text that its file has for it, as a PDF does for a page. The model never sees it."""
        return ""

    def layer(self) -> TextLayer | None:
        """The words of that text which the picture shows, with their places, and the picture itself."""
        return None

    def digest(self) -> bytes:
        """SHA-256 over everything that shapes the decoded pixels."""
        return digest_of("pixels", self.width, self.height, self.decode().data)


def _span(start: float, end: float, length: int) -> tuple[float, float]:
    first = min(max(start * length, 0), length - 1)
    return first, min(max(end * length, first + 1), length)


class DeferredImage(ABC):
    """A source that is part of a file, such as a page."""

    @abstractmethod
    def open(self, access: MediaAccess, background: Colour) -> Image: ...


def open_image(source: object, access: MediaAccess, *, background: Colour = WHITE) -> Image:
    """Arrays and loaded PIL images are not copied: they must stay as they are until decoded."""
    background = checked_colour(background)
    if isinstance(source, Blob):
        return _FileImage(source, access.limits, background)
    if is_encoded_source(source):
        return _FileImage(open_blob(source, access, "image"), access.limits, background)
    if isinstance(source, DeferredImage):
        return source.open(access, background)
    if isinstance(source, PIL.Image.Image):
        with blaming_input("cannot read the PIL image"):
            access.limits.check_pixels(*source.size)
            if blob := _unread_file(source, access.limits):
                return _FileImage(blob, access.limits, background)
            return _PillowImage(source, access.limits, background)
    if is_array(source):
        samples = channels_last(source)
        image = ArrayImage(samples, access.limits, background)
        check_levels([samples])
        return image
    kind = type(source).__name__
    raise MediaError(f"an image must be bytes, a path, a URL, a PIL image, an array or a tensor, not {kind}")


class ArrayImage(Image):
    def __init__(self, samples: Samples, limits: MediaLimits, background: Colour) -> None:
        self._samples, self._background = samples, background
        self.height, self.width = samples.shape[:2]
        limits.check_pixels(self.width, self.height)

    def decode(self) -> Pixels:
        return to_pixels(self._samples, self._background)


class _FileImage(Image):
    def __init__(self, blob: Blob, limits: MediaLimits, background: Colour) -> None:
        self._blob, self._limits, self._background = blob, limits, background
        self._format = require_format(blob.read(HEAD_BYTES), IMAGE_FORMATS)
        with blaming_input(f"cannot read the {self._format} image"), blob.open() as file:
            reader = open_reader(file, self._format, limits)
            self._stored_size = reader.size
            self.width, self.height = reader.shown_size or reader.size
            limits.check_pixels(self.width, self.height)
            notes, self.doubts = reader.notes(), reader.doubts()
            self.notes = notes + self.doubts

    def digest(self) -> bytes:
        return digest_of("image file", self._background, self._blob.sha256)

    def decode(self) -> Pixels:
        check_cancelled()
        with blaming_input(f"cannot decode the {self._format} image"), self._blob.open() as file:
            picture = open_reader(file, self._format, self._limits).load()
            if picture.size != self._stored_size:
                raise MediaError(f"the {self._format} image is not of the size that its header states")
            return _stretched(flatten(picture, self._background), self)


class _PillowImage(Image):
    def __init__(self, picture: PIL.Image.Image, limits: MediaLimits, background: Colour) -> None:
        picture.load()
        self._picture, self._background = picture, background
        self._orientation = exif_orientation(picture)
        self.width, self.height = shown_size(picture, upright_size(picture.size, self._orientation))
        limits.check_pixels(self.width, self.height)
        self.notes = colour_notes(picture)
        if picture.format != "MPO" and _is_animated(picture):
            self.notes += (f"only frame {picture.tell() + 1} of a multi-frame image is used",)

    def decode(self) -> Pixels:
        with blaming_input("cannot read the PIL image"):
            upright = turn_upright(to_eight_bits(self._picture), self._orientation)
            return _stretched(flatten(upright, self._background), self)


def _stretched(pixels: Pixels, image: Image) -> Pixels:
    if pixels.shape[:2] == (image.height, image.width):
        return pixels
    size = image.width, image.height
    return flatten(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BILINEAR), WHITE)


def _is_animated(picture: PIL.Image.Image) -> bool:
    """To find out, Pillow reads a GIF's first frame again, over the caller's edits."""
    edited = picture.copy() if picture.format == "GIF" else None
    is_animated: bool = getattr(picture, "is_animated", False)
    if edited and is_animated:
        picture.paste(edited)
    return is_animated


def _unread_file(picture: PIL.Image.Image, limits: MediaLimits) -> Blob | None:
    """The file behind a PIL image that is still as `Image.open` left it.

    Loading the image itself would leave its pixels on the caller's object, for every image in a batch.
    """
    if not isinstance(picture, ImageFile.ImageFile) or picture.format not in _REOPENABLE_FORMATS:
        return None
    # Loading empties `tile`. WebP and AVIF have none until then, but loading takes their `fp` away.
    file, is_pending = picture.fp, picture.tile or picture.format in ("WEBP", "AVIF")
    if file is None or not is_pending or picture.tell() != 0:
        return None
    position = file.tell()
    try:
        # A draft, an edited orientation or a new transparent colour exists only on the caller's object.
        if _settings(picture) != _settings(PIL.Image.open(file)):
            return None
        limits.byte_limit("max_image_bytes").check(file.seek(0, os.SEEK_END))
        with suppress(OSError, ValueError, AttributeError):
            path = Path(os.fsdecode(picture.filename)).resolve()
            if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                return FileBlob(path)
        file.seek(0)
        return MemoryBlob(file.read())
    finally:
        file.seek(position)


def _settings(picture: PIL.Image.Image) -> tuple[object, ...]:
    return picture.size, picture.mode, picture.info.get("transparency"), exif_orientation(picture)
