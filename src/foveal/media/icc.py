"""From the colours that a picture's profile defines or names to sRGB, which models were trained on."""

import io
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import product

import numpy as np
import PIL.Image
from PIL import ImageCms

from foveal.media.cicp import Cicp

_MAX_PROFILE_BYTES = 16 * 2**20
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_CICP_TAG = re.compile(rb"cicp\0\0\0\0(..)", re.DOTALL)
_LEVELS = range(0, 256, 15)

Conversion = Callable[[PIL.Image.Image], PIL.Image.Image]


def profile_notes(picture: PIL.Image.Image) -> tuple[str, ...]:
    try:
        _transform_for(picture)
    except ValueError:
        return ("the colour profile is damaged or made for other colours, so it is not applied",)
    return ()


def srgb_conversion(picture: PIL.Image.Image) -> Conversion | None:
    """For any part of `picture`, unless it needs none. It keeps transparency."""
    if cicp := _named_colours(picture):
        return cicp.to_srgb if cicp.needs_conversion else None
    try:
        transform = _transform_for(picture)
    except ValueError:
        return None
    if transform is None:
        return None

    def convert(part: PIL.Image.Image) -> PIL.Image.Image:
        if not part.has_transparency_data:
            return transform.apply(part.convert(transform.input_mode))
        part = (part.convert("LA") if part.mode == "La" else part).convert("RGBA")
        converted = transform.apply(part.convert(transform.input_mode))
        converted.putalpha(part.getchannel("A"))
        return converted

    return convert


def _named_colours(picture: PIL.Image.Image) -> Cicp | None:
    """A profile cannot define HDR, so it names it. Any other profile counts for more than a name."""
    if isinstance(profile := picture.info.get("icc_profile"), bytes) and profile:
        named = Cicp(*found[1]) if (found := _CICP_TAG.search(profile)) else None
        return named if named and named.is_hdr else None
    if nclx := picture.info.get("nclx_profile"):  # as pillow-heif gives it
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    return picture.info.get("cicp")


def _transform_for(picture: PIL.Image.Image) -> ImageCms.ImageCmsTransform | None:
    if not (profile := picture.info.get("icc_profile")) or picture.mode == "LAB" or _named_colours(picture):
        return None
    if not isinstance(profile, bytes) or len(profile) > _MAX_PROFILE_BYTES:
        raise ValueError
    space, mode = profile[16:20], picture.mode
    if space == b"RGB " and mode != "CMYK":
        return _transform(profile, "RGB")
    if space == b"GRAY" and mode in _GREY_MODES:
        return _transform(profile, "L")
    if space == b"CMYK" and mode == "CMYK":
        return _transform(profile, "CMYK")
    raise ValueError


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB under any of its many profiles, where converting would only add rounding."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        raise ValueError from error
    probe = PIL.Image.fromarray(np.array([list(product(_LEVELS, repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
