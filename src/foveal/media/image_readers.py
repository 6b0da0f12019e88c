"""One reader for each way of decoding an image file. Opening reads the header; `load` decodes."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import BinaryIO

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
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, exif_orientation, turn_upright, upright_size
from foveal.media.pixels import depth_notes, to_eight_bits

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
_JPEG_END = b"\xff\xd9"
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


class ImageReader(ABC):
    size: tuple[int, int]
    """Upright width and height."""

    @abstractmethod
    def load(self) -> PIL.Image.Image:
        """The first frame, upright, at 8 bits a sample."""

    def notes(self) -> tuple[str, ...]:
        return ()


def open_reader(file: BinaryIO, format_name: str, limits: MediaLimits) -> ImageReader:
    if format_name == "HEIC":
        return _HeicReader(file)
    try:
        return _PillowReader(file, format_name)
    except SyntaxError as refusal:
        # Pillow turns down some valid files: CMYK TIFF with alpha, AVIF from early encoders.
        if format_name not in ("TIFF", "AVIF"):
            raise
        from foveal.media.ffmpeg_stills import decode_still

        picture = decode_still(file, format_name, limits)
        if picture is None:
            raise refusal from None
        return _DecodedReader(picture)


def first_frame_notes(frame_count: int) -> tuple[str, ...]:
    return (f"only the first of {frame_count} frames is used",) if frame_count > 1 else ()


class _PillowReader(ImageReader):
    def __init__(self, file: BinaryIO, format_name: str) -> None:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            file = _StrictFile(file.read())
        self._file = file
        self._picture = picture = _PLUGINS[format_name](file)
        if format_name == "PNG":
            _read_trailing_png_metadata(picture, file)
            _scale_png_colour_key(picture)
        self._orientation = exif_orientation(picture)
        self.size = upright_size(picture.size, self._orientation)
        if isinstance(picture, TiffImagePlugin.TiffImageFile):  # It turns itself while loading.
            stored = picture.tag_v2[ExifTags.Base.ImageWidth], picture.tag_v2[ExifTags.Base.ImageLength]
            self.size = upright_size(stored, self._orientation)
            self._orientation = UPRIGHT

    def notes(self) -> tuple[str, ...]:
        depth = depth_notes(self._picture)
        try:
            return depth + first_frame_notes(getattr(self._picture, "n_frames", 1))
        except Exception:
            return (*depth, "only the first frame is used; the later ones are damaged")

    def load(self) -> PIL.Image.Image:
        if isinstance(self._file, _StrictFile):
            self._file.is_decoding = True
        self._picture.load()
        if isinstance(self._picture, JpegImagePlugin.JpegImageFile) and _ends_early(
            self._picture, self._file
        ):
            raise MediaError("the image file is truncated")
        return turn_upright(to_eight_bits(self._picture), self._orientation)


class _StrictFile(io.BytesIO):
    """Raises at its end, where a host's LOAD_TRUNCATED_IMAGES would have Pillow fill in missing rows."""

    is_decoding = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_decoding and size and not data:
            raise MediaError("the image file is truncated")
        return data


def _ends_early(picture: PIL.Image.Image, file: BinaryIO) -> bool:
    """If a JPEG's end marker comes too soon, libjpeg fills the rest with grey and Pillow says nothing.

    Bytes put before that marker tell such grey from the picture's own: a whole picture ignores them.
    """
    corner = picture.crop((picture.width - 1, picture.height - 1, *picture.size))
    if not set(corner.tobytes()) <= {127, 128}:
        return False
    file.seek(0)
    if not (data := file.read()).endswith(_JPEG_END):
        return False
    padded = JpegImagePlugin.JpegImageFile(io.BytesIO(data[:-2] + bytes(4096) + _JPEG_END))
    return padded.tobytes() != picture.tobytes()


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


def _scale_png_colour_key(picture: ImageFile.ImageFile) -> None:
    """Pillow brings samples to 8 bits but not the transparent colour, which then matches wrongly."""
    key, layout = picture.info.get("transparency"), picture.tile[0].args
    if isinstance(key, int) and layout in ("L;2", "L;4"):
        picture.info["transparency"] = key * (85 if layout == "L;2" else 17)
    elif isinstance(key, tuple) and layout == "RGB;16B":
        picture.info["transparency"] = tuple(level >> 8 for level in key)


class _HeicReader(ImageReader):
    """Uses pillow-heif without registering it, which would change `Image.open` for the host program."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            import pillow_heif
        except ImportError:
            raise MediaError("reading HEIC needs a plugin: pip install pillow-heif") from None
        self._heif = pillow_heif.open_heif(file.read(), remove_stride=False)
        self.size = self._heif.size  # The decoder applies the container's turns, which outrank EXIF.

    def notes(self) -> tuple[str, ...]:
        return (f"only the primary one of {len(self._heif)} images is used",) if len(self._heif) > 1 else ()

    def load(self) -> PIL.Image.Image:
        heif = self._heif
        data = heif.data
        return PIL.Image.frombytes(heif.mode, heif.size, data, "raw", heif.mode, heif.stride)


class _DecodedReader(ImageReader):
    def __init__(self, picture: PIL.Image.Image) -> None:
        self._picture = picture
        self.size = picture.size

    def load(self) -> PIL.Image.Image:
        return self._picture
