"""One reader for each way of decoding an image file. Opening reads the header; `load` decodes."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple, TypeVar

import PIL.Image
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from foveal.errors import MediaError
from foveal.media import jpeg
from foveal.media.blobs import MemoryBlob
from foveal.media.children import call_in_child
from foveal.media.cicp import Cicp
from foveal.media.errors import LibraryError
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, exif_orientation, turn_upright, upright_size
from foveal.media.pixels import colour_notes, to_eight_bits
from foveal.media.tiff import shown_size

# Called directly: `Image.open` would apply the host program's plugins and pixel limit, not ours.
_PLUGINS: dict[str, Callable[[BinaryIO], ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
}
_PNG_COLOURS = re.compile(rb"\0\0\0\x04cICP(..)", re.DOTALL)
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_Result = TypeVar("_Result")


class ImageReader(NamedTuple):
    size: tuple[int, int]  # upright
    load: Callable[[], PIL.Image.Image]  # the first frame, upright, at 8 bits a sample
    notes: Callable[[], tuple[str, ...]] = tuple
    shown_size: tuple[int, int] | None = None  # where pixels need not be square
    doubts: Callable[[], tuple[str, ...]] = tuple


def open_reader(file: BinaryIO, format_name: str, limits: MediaLimits) -> ImageReader:
    if format_name == "HEIC":
        return _open_heic(file, limits)
    try:
        return _open_with_pillow(file, format_name, limits)
    except SyntaxError as refusal:
        # Pillow turns down some valid files: CMYK TIFF with alpha, AVIF from early encoders.
        if format_name not in ("TIFF", "AVIF"):
            raise
        from foveal.media.ffmpeg import decode_still

        picture = _in_child(decode_still, file, limits, format_name, limits)
        if picture is None:
            raise refusal from None
        if format_name == "AVIF":
            _read_avif_colours(picture, file, limits)
        return ImageReader(picture.size, lambda: picture)


def _open_with_pillow(file: BinaryIO, format_name: str, limits: MediaLimits) -> ImageReader:
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        file = _StrictFile(file.read())
    picture = _PLUGINS[format_name](file)
    if format_name == "PNG":
        _read_trailing_png_metadata(picture, file)
        _scale_png_colour_key(picture)
        _read_png_colours(picture, file)
    orientation = exif_orientation(picture)
    size = upright_size(picture.size, orientation)
    if isinstance(picture, TiffImagePlugin.TiffImageFile):  # It turns itself while loading.
        stored = picture.tag_v2[ExifTags.Base.ImageWidth], picture.tag_v2[ExifTags.Base.ImageLength]
        size, orientation = upright_size(stored, orientation), UPRIGHT

    def load() -> PIL.Image.Image:
        if isinstance(file, _StrictFile):
            file.is_decoding = True
        picture.load()
        if format_name == "JPEG":
            file.seek(0)
            if jpeg.ends_early(file.read(), picture):
                raise MediaError("the image file is truncated")
        if format_name == "AVIF":
            _read_avif_colours(picture, file, limits)
        return turn_upright(to_eight_bits(picture), orientation)

    return ImageReader(
        size, load, lambda: colour_notes(picture), shown_size(picture, size), lambda: _other_frames(picture)
    )


def _other_frames(picture: PIL.Image.Image) -> tuple[str, ...]:
    try:
        count = getattr(picture, "n_frames", 1)
    except Exception:
        return ("only the first frame is used; the later ones are damaged",)
    return (f"only the first of {count} frames is used",) if count > 1 else ()


class _StrictFile(io.BytesIO):
    """Raises at its end, where a host's LOAD_TRUNCATED_IMAGES would have Pillow fill in missing rows."""

    is_decoding = False

    def read(self, size: int | None = -1, /) -> bytes:
        if self.is_decoding and self.tell() >= len(self.getvalue()):
            raise MediaError("the image file is truncated")
        return super().read(size)


def _read_trailing_png_metadata(picture: ImageFile.ImageFile, file: BinaryIO) -> None:
    """The orientation may follow the pixels, where Pillow finds it only by decoding them."""
    chunks = PngImagePlugin.PngStream(file)
    file.seek(picture.tile[0].offset - 8)
    try:
        while (chunk := chunks.read())[0] not in (b"IEND", b"fcTL"):
            kind, start, length = chunk
            if kind in _PNG_METADATA_CHUNKS:
                chunks.call(kind, start, length)
            file.seek(start + length + 4)
    except Exception:
        pass  # Decoding reports the damage if it reaches the pixels.
    picture.info.update(chunks.im_info)


def _read_png_colours(picture: ImageFile.ImageFile, file: BinaryIO) -> None:
    """Pillow passes over the chunk that names them, which takes the place of any profile."""
    file.seek(0)
    if found := _PNG_COLOURS.search(file.read(picture.tile[0].offset)):
        picture.info |= {"cicp": Cicp(*found[1]), "icc_profile": None}


def _scale_png_colour_key(picture: ImageFile.ImageFile) -> None:
    """Pillow brings 16-bit samples to 8 bits but not the transparent colour, which then matches wrongly."""
    key = picture.info.get("transparency")
    if isinstance(key, tuple) and picture.tile[0].args == "RGB;16B":
        picture.info["transparency"] = tuple(level >> 8 for level in key)


def _read_avif_colours(picture: PIL.Image.Image, file: BinaryIO, limits: MediaLimits) -> None:
    """Pillow does not tell what they are named. libheif does, as the container is HEIC's."""
    from foveal.media import heif

    with suppress(LibraryError):  # It is stricter than the decoder.
        picture.info["nclx_profile"] = _in_child(heif.header, file, limits).colours["nclx_profile"]


def _open_heic(file: BinaryIO, limits: MediaLimits) -> ImageReader:
    from foveal.media import heif  # loads libheif

    size, count, colours = _in_child(heif.header, file, limits)

    def load() -> PIL.Image.Image:
        picture = _in_child(heif.samples, file, limits).picture()
        picture.info |= colours
        return picture

    others = (f"only the primary one of {count} images is used",) if count > 1 else ()
    return ImageReader(size, load, doubts=lambda: others)


def _in_child(
    function: Callable[..., _Result], file: BinaryIO, limits: MediaLimits, *more: object
) -> _Result:
    file.seek(0)
    blob = MemoryBlob(file.read())
    return call_in_child(function, blob, *more, limits=limits, work="reading the image", waits=False)
