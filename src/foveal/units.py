"""A prompt as the engine holds it: token ids, their positions, and the units of vision work in it."""

import hashlib
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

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

    @classmethod
    def of(cls, pixels: Pixels, rows: int, cost: int, salt: bytes = b"") -> Self:
        pixels = np.ascontiguousarray(pixels)
        digest = hashlib.sha256(repr((pixels.shape, rows, salt)).encode())
        digest.update(pixels.data)
        return cls(digest.digest(), pixels, rows, cost)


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
