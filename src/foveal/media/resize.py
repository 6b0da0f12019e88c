"""Antialiased resizing of 8-bit pixels, with the bytes that the models' references give."""

from typing import Literal, TypeAlias

import numpy as np
import PIL.Image
import torch
from torch.nn import functional

from foveal.core.units import Pixels
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json

Filter: TypeAlias = Literal["bilinear", "bicubic", "lanczos"]

_TORCH_HAS_LANCZOS = torch.__version__ >= "2.12"


def filter_of(settings: Json, default: Filter) -> Filter:
    """From an image processor's settings, which use Pillow's numbers."""
    filters: dict[int | None, Filter] = {None: default, 1: "lanczos", 2: "bilinear", 3: "bicubic"}
    if settings.get("resample") not in filters:
        raise CheckpointError(f"The processor setting resample={settings['resample']} is not supported.")
    return filters[settings.get("resample")]


def resize(pixels: Pixels, size: tuple[int, int], kind: Filter) -> Pixels:
    """From [height, width, 3] to `size`, which is (width, height), as transformers does it."""
    if pixels.shape[1::-1] == size:
        return pixels
    if kind == "lanczos" and not _TORCH_HAS_LANCZOS:
        return resize_with_pillow(pixels, size, kind)
    channels_last = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized: torch.Tensor = functional.interpolate(channels_last, size[::-1], mode=kind, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def resize_with_pillow(pixels: Pixels, size: tuple[int, int], kind: Filter) -> Pixels:
    """Differs from `resize` by a level or two in a few pixels of a thousand."""
    return np.array(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling[kind.upper()]))
