"""The eight ways a picture can be stored turned or mirrored, numbered as in EXIF."""

import PIL.Image
from PIL import ExifTags
from PIL.Image import Transpose

UPRIGHT = 1

_CORRECTIONS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def exif_orientation(picture: PIL.Image.Image) -> int:
    """From the metadata read so far. A viewer shows a picture with garbled EXIF as it is stored."""
    try:
        # The base method, since the PNG plugin's own decodes the pixels first.
        value = PIL.Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
        return int(value) if value is not None and value in _CORRECTIONS else UPRIGHT
    except Exception:
        return UPRIGHT


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def turn_upright(picture: PIL.Image.Image, orientation: int) -> PIL.Image.Image:
    return picture if orientation == UPRIGHT else picture.transpose(_CORRECTIONS[orientation])
