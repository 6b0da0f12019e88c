"""From a decoded picture in any of Pillow's modes to opaque 8-bit sRGB."""

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ExifTags, TiffImagePlugin

from foveal.errors import MediaError
from foveal.media.errors import excerpt
from foveal.media.icc import profile_notes, srgb_conversion
from foveal.utils.threads import in_threads

Pixels = NDArray[np.uint8]
"""[height, width, 3]"""
Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)
_STRIP_PIXELS = 2**17


def checked_colour(colour: object) -> Colour:
    match colour:
        case (int(red), int(green), int(blue)) if all(0 <= level <= 255 for level in (red, green, blue)):
            return int(red), int(green), int(blue)
    raise MediaError(f"the background must be three integers in 0..255, not {excerpt(colour)}")


def colour_notes(picture: PIL.Image.Image) -> tuple[str, ...]:
    notes = profile_notes(picture)
    if picture.mode in ("I", "F"):
        notes += ("signed, 32-bit or float samples have no fixed white, so they are scaled by their range",)
    return notes


def to_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scales deep greys, which Pillow's own conversion would clip to white."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    samples = np.asarray(picture)
    tags = picture.tag_v2 if isinstance(picture, TiffImagePlugin.TiffImageFile) else None
    if picture.mode in ("I", "F"):
        grey = _scaled_by_range(samples)
    else:
        bits = tags[ExifTags.Base.BitsPerSample][0] if tags else 16
        grey = (samples >> (bits - 8)).astype(np.uint8)
    if tags and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    scaled = PIL.Image.fromarray(grey)
    scaled.info = {name: value for name, value in picture.info.items() if name != "transparency"}
    if (clear := picture.info.get("transparency")) is not None:
        scaled.putalpha(PIL.Image.fromarray(samples != clear))
    return scaled


def _scaled_by_range(samples: NDArray[np.int32 | np.float32]) -> NDArray[np.uint8]:
    low, high = float(samples.min()), float(samples.max())
    if not np.isfinite([low, high]).all():
        raise MediaError("the image has samples that are not finite")
    usual_whites = (1, 255, 65535) if samples.dtype.kind == "f" else (255, 65535)
    if low >= 0:
        low, high = 0, next((white for white in usual_whites if high <= white), high)
    scaled: NDArray[np.float64] = (samples.astype(np.float64) - low) * (255 / ((high - low) or 1))
    return scaled.round().astype(np.uint8)


def fitted(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Scaled to a width and a height as by a player: between black bars, if it has another shape."""
    if pixels.shape[1::-1] == size:
        return pixels
    picture, method = PIL.Image.fromarray(pixels), PIL.Image.Resampling.BILINEAR
    zoom = min(size[0] / picture.width, size[1] / picture.height)
    inner = picture.resize(
        (max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))), method
    )
    left, top = (inner.width - size[0]) // 2, (inner.height - size[1]) // 2
    return np.array(inner.crop((left, top, left + size[0], top + size[1])))


def flatten(picture: PIL.Image.Image, background: Colour) -> Pixels:
    """Works in strips, so that the result is the only full-size allocation and the rest stays in cache."""
    width, height = picture.size
    pixels = np.empty((height, width, 3), np.uint8)
    is_transparent, to_srgb = picture.has_transparency_data, srgb_conversion(picture)
    rows = max(1, _STRIP_PIXELS // width)

    def flatten_strip(top: int) -> None:
        strip = picture.crop((0, top, width, min(top + rows, height)))
        if to_srgb:
            strip = to_srgb(strip)
        if is_transparent:
            strip = (strip.convert("LA") if strip.mode == "La" else strip).convert("RGBA")
            strip = PIL.Image.alpha_composite(PIL.Image.new("RGBA", strip.size, background), strip)
        elif strip.mode != "RGB":
            strip = strip.convert("RGB")
        pixels[top : top + rows] = np.frombuffer(strip.tobytes("raw", "RGB"), np.uint8).reshape(-1, width, 3)

    tops = range(0, height, rows)
    if to_srgb and len(tops) > 1:
        # A colour profile takes four times as long as decoding a JPEG, and needs no GIL. The rest does.
        in_threads(flatten_strip, tops)
    else:
        for top in tops:
            flatten_strip(top)
    return pixels
