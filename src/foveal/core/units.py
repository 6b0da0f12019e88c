"""A prompt as the engine holds it: token ids, their positions, and the units of vision work in it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.core.lora import Adapter

Modality: TypeAlias = Literal["image", "video"]
Pixels: TypeAlias = NDArray[np.uint8]
Arrays: TypeAlias = Mapping[str, NDArray[Any]]  # what another library's processor made of an image
Positions: TypeAlias = NDArray[np.int64]  # [axes, tokens]
_NO_PIXELS = np.empty((0, 0, 0, 3), np.uint8)


@dataclass(frozen=True, eq=False)
class Unit:
    """A tile, slice, frame or frame pair, which the tower encodes without seeing any other."""

    digest: bytes
    pixels: Pixels  # [frames, height, width, 3], as resized for the tower
    rows: int  # the tokens that it becomes
    cost: int  # the patches that the tower reads
    adapter: Adapter | None = None  # only one that updates the tower or the connector
    embedding: NDArray[np.float32] | None = None  # [rows, width], in place of pixels
    arrays: Arrays = field(default_factory=dict)  # in place of pixels

    @classmethod
    def of(
        cls, pixels: Pixels | Arrays, rows: int, cost: int, salt: bytes = b"", adapter: Adapter | None = None
    ) -> Self:
        arrays, pixels = (pixels, _NO_PIXELS) if isinstance(pixels, Mapping) else ({}, pixels)
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(repr((pixels.shape, rows, salt, adapter and adapter.tower_digest)).encode())
        digest.update(pixels.data)
        for name, array in arrays.items():
            digest.update(repr((name, array.shape, array.dtype)).encode())
            digest.update(array.data)
        return cls(digest.digest(), pixels, rows, cost, adapter, arrays=arrays)

    @classmethod
    def precomputed(cls, embedding: NDArray[np.float32], salt: bytes) -> Self:
        digest = hashlib.sha256(repr(("rows", embedding.shape, salt)).encode())
        digest.update(embedding.data)
        return cls(digest.digest(), _NO_PIXELS, len(embedding), 0, embedding=embedding)

    @property
    def pixel_bytes(self) -> int:
        return self.pixels.nbytes + sum(array.nbytes for array in self.arrays.values())


@dataclass(frozen=True)
class Span:
    """The tokens whose embeddings are one unit's rows, or a run of them if text stands among them."""

    start: int
    unit: Unit
    offset: int = 0  # of its first row within the unit
    rows: int = 0  # 0 for all of the unit's

    @property
    def end(self) -> int:
        return self.start + (self.rows or self.unit.rows)


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: tuple[int, ...]
    positions: Positions
    spans: tuple[Span, ...] = ()  # in order
    salt: bytes = b""  # prompts share cached work only if their salts agree
    adapter: Adapter | None = None
    branches: tuple[int, ...] = ()  # after this many tokens, a later prompt is likely to go another way
    reusable: float = math.inf  # the tokens that a later prompt may begin with, and that are worth caching
    outlived: frozenset[bytes] = frozenset()  # the digests of earlier units that will not come again

    @property
    def units(self) -> list[Unit]:
        return [span.unit for span in self.spans if not span.offset]
