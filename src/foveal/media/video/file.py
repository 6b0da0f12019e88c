"""An encoded video. It holds an index of time stamps, and a child process reads the file for each decode."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob, digest_of
from foveal.media.children import call_in_child, stream_from_child
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour, Pixels
from foveal.media.video.base import FramesLost, Video
from foveal.media.video.chosen import Undecodable, chosen_frames
from foveal.media.video.index import FrameIndex, scan

_TOLERATED_LOSS = 0.2
_WORK = "reading the video"


class VideoFile(Video):
    is_encoded = True
    times: NDArray[np.float64]

    def __init__(self, blob: Blob, limits: MediaLimits, background: Colour) -> None:
        self._blob, self.limits, self._background = blob, limits, background
        index = call_in_child(scan, blob, limits, limits=limits, work=_WORK, waits=False)
        (self.width, self.height), self.fps, self.duration = index.size, index.fps, index.duration
        self._set_frames(index)

    def _set_frames(self, index: FrameIndex) -> None:
        count, lost = len(index.stamps), index.lost
        damage = f"{lost:,} of {count + lost:,} frames are damaged or missing"
        if not count or lost > max(1, _TOLERATED_LOSS * (count + lost)):
            raise MediaError(f"the video is too badly damaged: {damage}")
        self._index, self.times = index, index.times
        self.frame_count = self.source_frame_count = count
        self.notes = self.doubts = index.notes + ((f"{damage}, and are left out",) if lost else ())

    def digest(self) -> bytes:
        return digest_of("video file", self._background, self._blob.sha256, self._index.stamps.data)

    def _decode(self, indices: list[int]) -> Iterator[Pixels]:
        index, limits = self._index, self.limits
        try:
            yield from stream_from_child(
                chosen_frames, self._blob, index, indices, limits, self._background, limits=limits, work=_WORK
            )
        except Undecodable as error:
            rest, sound = copy.copy(self), error.sound
            lost = index.lost + int((~sound).sum())
            rest._set_frames(replace(index, stamps=index.stamps[sound], times=index.times[sound], lost=lost))
            raise FramesLost(f"{error}: {rest.notes[-1]}", rest) from None
