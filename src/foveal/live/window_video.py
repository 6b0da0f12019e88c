"""A window of live video as a prompt's item. The units of its frames are kept from the last window."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from foveal.core.units import Unit
from foveal.live.windows import Window
from foveal.media.blobs import digest_of
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Pixels
from foveal.prompt.layout import PlannedItem, SlidingVideo
from foveal.prompt.processor import MediaPlan, Processor

KeptUnits: TypeAlias = dict[Hashable, Sequence[Unit]]


class WindowVideo(SlidingVideo):
    """It stands for a file that ends with the window, so that frames are chosen and sized as for that."""

    is_encoded, notes = True, ()

    def __init__(self, window: Window, fps: float, limits: MediaLimits, kept: KeptUnits) -> None:
        self._frames, self._kept, self.limits = window.frames, kept, limits
        self.height, self.width = window.frames[0].pixels.shape[:2]
        self.frame_count = self.source_frame_count = len(window.frames)
        self.times, self.fps, self.duration = np.array([f.time for f in window.frames]), fps, window.end

    def digest(self) -> bytes:
        return digest_of(*(part for frame in self._frames for part in (frame.time, frame.pixels.data)))

    def _decode(self, indices: list[int]) -> Iterator[Pixels]:
        return (self._frames[index].pixels.copy() for index in indices)

    def units(
        self, entry: PlannedItem, processor: Processor, cut: Callable[[MediaPlan], list[Unit]]
    ) -> list[Unit]:
        """A window's frames have one size however many they are, so each unit's can be planned alone."""
        assert entry.clip
        clip, step, units, now = entry.clip, processor.frames_per_unit, list[Unit](), KeptUnits()
        for own in (slice(first, first + step) for first in range(0, len(clip.indices), step)):
            key = (tuple(clip.times[own]), self.width, self.height, repr(entry.plan.recipe))
            alone = replace(clip, indices=clip.indices[own], times=clip.times[own])
            now[key] = (
                now.get(key) or self._kept.get(key) or cut(processor.plan_video(alone, entry.item.options))
            )
            units += now[key]
        earlier = {unit.digest for kept in self._kept.values() for unit in kept}
        self.outlived = frozenset(earlier - {unit.digest for unit in units})
        self._kept.clear()
        self._kept.update(now)
        return units
