"""The prompts that are compared."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foveal.core.units import Modality, Pixels

_QUESTION = "In a few sentences, say what is going on here."
_TEXT = "A café sold 1,204 cups of tea in 3 days.\nHow many was that a day, and how would you check it?"


@dataclass(frozen=True)
class Case:
    name: str
    media: Mapping[str, Any] | None = None  # a content part

    @property
    def text(self) -> str:
        return _QUESTION if self.media else _TEXT

    @property
    def content(self) -> str | list[Mapping[str, Any]]:
        return [self.media, {"type": "text", "text": self.text}] if self.media else self.text


def drawn_cases(modalities: Collection[Modality]) -> list[Case]:
    """Their sizes are not square and are no multiple of a patch, so that swaps and roundings show."""
    cases = []
    if "image" in modalities:
        cases.append(Case("drawn image", {"type": "image", "image": _scene(421, 283, 0.3)}))
    if "video" in modalities:
        frames = np.stack([_scene(397, 293, moment) for moment in (0.2, 0.4, 0.6, 0.8)])
        timing = {"fps": 10, "total_num_frames": 40, "frames_indices": [0, 10, 20, 30]}
        cases.append(Case("drawn video", {"type": "video", "video": (frames, timing)}))
    return cases


def _scene(width: int, height: int, moment: float) -> Pixels:
    """A red ball crosses a blue sky, above a chequered floor. No flip or turn maps it onto itself."""
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([40 + 120 * x // width, 110 + 130 * y // height, np.full_like(x, 235)], axis=-1)
    floor = y > 0.7 * height
    pixels[floor] = np.where((x // 19 + y // 13)[floor, None] % 2, (30, 120, 40), (240, 225, 160))
    pixels[np.hypot(x - moment * width, y - 0.4 * height) < 0.17 * height] = (215, 30, 25)
    return pixels.astype(np.uint8)
