"""Images that come already encoded. Their size stands in for their pixels when the prompt is planned."""

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load

from foveal.core.units import Pixels
from foveal.errors import MediaError
from foveal.media.image import Image
from foveal.media.inline import decode_base64
from foveal.media.limits import MediaLimits
from foveal.options import checks

_ROWS, _SIZE, _GRID = "image_embeds", "image_size", "image_grid_thw"
_NOMINAL_SIZE = (448, 448)  # for rows that come without a size, and so must be one unit's


@dataclass(frozen=True)
class Precomputed:
    """An attachment's source: rows, a dict with them, or either as the bytes or base64 of a file."""

    value: object


class EmbeddedImage(Image):
    def __init__(
        self, source: Precomputed, row_width: int, patch_size: int | None, limits: MediaLimits
    ) -> None:
        value = _from_file(source.value, limits) if isinstance(source.value, str | bytes) else source.value
        given = checks.mapping(
            _ROWS, value if isinstance(value, Mapping) else {_ROWS: value}, (_ROWS, _SIZE, _GRID)
        )
        self.rows = _rows(given.get(_ROWS), row_width)
        self.has_size = _SIZE in given or _GRID in given
        self.width, self.height = _NOMINAL_SIZE
        if _SIZE in given:
            self.width, self.height = _integers(_SIZE, given[_SIZE], 2)
        elif _GRID in given:
            frames, rows, columns = _integers(_GRID, given[_GRID], 3)
            if frames != 1 or patch_size is None:
                raise MediaError(
                    f"{_GRID} must be [1, rows, columns], for a model that has such a grid", _GRID
                )
            self.width, self.height = columns * patch_size, rows * patch_size
        limits.check_pixels(self.width, self.height)

    def decode(self) -> Pixels:
        raise MediaError("precomputed embeddings have no pixels")

    def check_rows(self, planned: int) -> None:
        if len(self.rows) != planned:
            subject = (
                f"{self.width}x{self.height} pixels with these options"
                if self.has_size
                else f"an image without {_SIZE}"
            )
            raise MediaError(f"{_ROWS} has {len(self.rows)} rows, but {subject} takes {planned}", _ROWS)


def precomputed_images(value: Any, row_width: int) -> Iterator[Precomputed] | None:
    """Reads vLLM's forms of `multi_modal_data["image"]`, in which one value may hold several images."""
    if isinstance(value, Mapping):
        given: Any = value.get(_GRID)
        grids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(grids, list | tuple) or len(grids) < 2 or not isinstance(grids[0], list | tuple):
            return iter([Precomputed(value)])
        # All the images' rows are joined, and each has them in proportion to its patches.
        sizes = [math.prod(_integers(_GRID, grid, 3)) for grid in grids]
        rows = _rows(value.get(_ROWS), row_width)
        bounds = [patches * len(rows) // sum(sizes) for patches in accumulate(sizes, initial=0)]
        return (
            Precomputed({**value, _ROWS: rows[bounds[i] : bounds[i + 1]], _GRID: grid})
            for i, grid in enumerate(grids)
        )
    # No picture is a float tensor whose rows are as long as the model's, unless it has a picture's channels.
    if _has_rows(value, row_width):
        if value.ndim == 2:
            return iter([Precomputed(value)])
        if value.ndim == 3 and not may_be_three_images(value, row_width):
            return map(Precomputed, value)
    return None


def may_be_three_images(value: Any, row_width: int) -> bool:
    """A picture's three channels look like three images' rows, if it is as wide as they are."""
    return _has_rows(value, row_width) and value.ndim == 3 and len(value) == 3


def _has_rows(value: object, width: int) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape[-1:] == (width,)


def _from_file(data: str | bytes, limits: MediaLimits) -> object:
    raw = decode_base64(data, limits.byte_limit("max_image_bytes")) if isinstance(data, str) else data
    try:
        if not raw.startswith(b"\x93NUMPY"):
            return load(raw)
        file = io.BytesIO(raw)
        np.lib.format.read_magic(file)
        shape, column_major, dtype = np.lib.format.read_array_header_1_0(file)
        # Over the bytes that came, so that a header cannot ask for memory.
        return np.frombuffer(raw, dtype, offset=file.tell()).reshape(
            shape, order="F" if column_major else "C"
        )
    except (SafetensorError, ValueError, KeyError, RuntimeError) as error:
        raise MediaError(
            f"{_ROWS} must be a safetensors or .npy file; pickles are never read", _ROWS
        ) from error


def _rows(value: object, width: int) -> NDArray[np.float32]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_floating_point():
        value = value.detach().to("cpu", torch.float32).numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        raise MediaError(f"{_ROWS} must be a dense tensor or array of floats", _ROWS)
    if value.ndim not in (2, 3) or value.shape[-1] != width:
        raise MediaError(f"{_ROWS} is {list(value.shape)}, but this model takes [rows, {width}]", _ROWS)
    with np.errstate(over="ignore"):
        rows = value.astype(np.float32, order="C").reshape(-1, width)
    if not np.isfinite(rows).all():
        raise MediaError(f"{_ROWS} holds numbers that are not finite", _ROWS)
    return rows


def _integers(name: str, value: Any, count: int) -> list[int]:
    entries = checks.items(name, value.flatten().tolist() if hasattr(value, "flatten") else value)
    entries = entries[0] if len(entries) == 1 and isinstance(entries[0], list | tuple) else entries
    if len(entries) != count:
        checks.refuse(name, f"{count} integers", entries)
    return [checks.integer(name, entry, 1, 2**31) for entry in entries]
