"""Pixels handed over as numpy arrays or torch tensors. Each kind has one layout; none is guessed."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.errors import blaming_input
from foveal.media.pixels import Colour, Pixels, flatten

Samples = NDArray[Any]
"""[..., height, width, channels], in the caller's element type and, where possible, memory."""

_CHANNEL_COUNTS = (1, 3, 4)


def is_array(source: object) -> bool:
    torch = sys.modules.get("torch")  # No tensor can exist before torch is imported.
    return isinstance(source, np.ndarray) or (torch is not None and isinstance(source, torch.Tensor))


def channels_last(source: Any, *, has_frames: bool = False) -> Samples:
    rank, frames = (4, "frames x ") if has_frames else (3, "")
    shape = tuple(source.shape)
    if isinstance(source, np.ndarray):
        samples = np.asarray(source)
        if len(shape) == 2 and not has_frames:
            return samples[..., None]
        if len(shape) == rank and shape[-1] in _CHANNEL_COUNTS:
            return samples
        layout = f"an array must be {frames}height x width x channels"
    else:
        if len(shape) == rank and shape[-3] in _CHANNEL_COUNTS:
            with blaming_input("cannot read the tensor"):
                tensor = source.detach().cpu()
                if tensor.is_floating_point() and tensor.element_size() < 4:
                    tensor = tensor.float()  # numpy has no bfloat16.
                return np.asarray(tensor.movedim(-3, -1).numpy())
        layout = f"a tensor must be {frames}channels x height x width"
    raise MediaError(f"{layout}, with 1, 3 or 4 channels, but the shape is {shape}; layouts are not guessed")


def check_levels(arrays: Iterable[Samples]) -> None:
    """Judges all of an item's arrays together, since one frame of a clip may well be nearly black."""
    brightest_float = 0.0
    for samples in arrays:
        if samples.dtype.kind not in "buif":
            raise MediaError(f"pixels must be integers or floats, not {samples.dtype}")
        if samples.dtype.kind in "bu" and samples.dtype.itemsize <= 2:
            continue
        low, high = float(samples.min()), float(samples.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise MediaError("the pixels include values that are not finite")
        if low < 0 or high > 255:
            raise MediaError(f"{samples.dtype} pixels must lie in 0..255, but these span {low:g}..{high:g}")
        if samples.dtype.kind == "f":
            brightest_float = max(brightest_float, high)
    if 0 < brightest_float <= 1:
        raise MediaError("float pixels must span 0..255, but these lie in 0..1; multiply them by 255")


def to_pixels(samples: Samples, background: Colour) -> Pixels:
    """From one picture's checked samples."""
    if samples.dtype.kind == "f":
        samples = np.rint(samples)
    elif samples.dtype.kind == "b":
        samples = samples * np.uint8(255)
    elif samples.dtype.kind == "u" and samples.dtype.itemsize == 2:
        samples = samples >> 8
    height, width, channels = samples.shape
    if channels == 4:
        return flatten(PIL.Image.fromarray(samples.astype(np.uint8, copy=False)), background)
    if channels == 3 and samples.flags.c_contiguous:
        return samples.astype(np.uint8)
    pixels = np.empty((height, width, 3), np.uint8)
    for channel in range(3):  # Plane by plane: numpy is slow over an innermost axis of three.
        pixels[..., channel] = samples[..., channel % channels]
    return pixels
