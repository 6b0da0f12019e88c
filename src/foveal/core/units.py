"""A prompt as the engine holds it: token ids, their positions, and the units of vision work in it."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.core.lora import Adapter

Modality: TypeAlias = Literal["image", "video"]
Pixels: TypeAlias = NDArray[np.uint8]
Positions: TypeAlias = NDArray[np.int64]  # [axes, tokens]


@dataclass(frozen=True, eq=False)
class Unit:
    """A tile, slice, frame or frame pair, which the tower encodes without seeing any other."""

    digest: bytes
    pixels: Pixels  # [frames, height, width, 3], as resized for the tower
    rows: int  # the tokens that it becomes
    cost: int  # the patches that the tower reads
    adapter: Adapter | None = None  # only one that updates the tower or the connector
    embedding: NDArray[np.float32] | None = None  # [rows, width], in place of pixels

    @classmethod
    def of(
        cls, pixels: Pixels, rows: int, cost: int, salt: bytes = b"", adapter: Adapter | None = None
    ) -> Self:
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(repr((pixels.shape, rows, salt, adapter and adapter.tower_digest)).encode())
        digest.update(pixels.data)
        return cls(digest.digest(), pixels, rows, cost, adapter)

    @classmethod
    def precomputed(cls, embedding: NDArray[np.float32], salt: bytes) -> Self:
        digest = hashlib.sha256(repr(("rows", embedding.shape, salt)).encode())
        digest.update(embedding.data)
        return cls(digest.digest(), np.empty((0, 0, 0, 3), np.uint8), len(embedding), 0, embedding=embedding)


@dataclass(frozen=True)
class Span:
    """The tokens whose embeddings are one unit's rows."""

    start: int
    unit: Unit

    @property
    def end(self) -> int:
        return self.start + self.unit.rows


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
