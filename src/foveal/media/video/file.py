"""An encoded video. It holds an index of time stamps, and reads the file again for each decode."""

import copy
from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob, digest_of
from foveal.media.limits import DecodeClock, MediaLimits
from foveal.media.pixels import Colour, Pixels, fitted
from foveal.media.video.base import FramesLost, Video
from foveal.media.video.decoder import every_frame, open_track, seek_frames
from foveal.media.video.index import scan
from foveal.media.video.pictures import Pictures
from foveal.media.video.track import Track

_TOLERATED_LOSS = 0.2


class VideoFile(Video):
    is_encoded = True
    times: NDArray[np.float64]

    def __init__(self, blob: Blob, limits: MediaLimits, background: Colour) -> None:
        self._blob, self.limits, self._background = blob, limits, background
        with open_track(blob, limits) as track:
            found = scan(blob, track, limits)
            self._pictures = Pictures(found.first_frame, limits, background)
            self.width, self.height = self._pictures.size_of(found.first_frame, track.pixel_aspect)
            # A GIF's frames are painted over one another, whatever they are marked as.
            self._keyframes = found.keyframes[:0] if track.codec == "gif" else found.keyframes
        self._own_notes = found.notes
        self.fps, self.duration = found.fps, found.duration
        self._set_frames(found.stamps, found.times, found.lost)

    def _set_frames(self, stamps: NDArray[np.int64], times: NDArray[np.float64], lost: int) -> None:
        damage = f"{lost:,} of {len(stamps) + lost:,} frames are damaged or missing"
        if not len(stamps) or lost > max(1, _TOLERATED_LOSS * (len(stamps) + lost)):
            raise MediaError(f"the video is too badly damaged: {damage}")
        self._stamps, self.times, self._lost = stamps, times, lost
        self.frame_count = self.source_frame_count = len(stamps)
        self.notes = self._own_notes + ((f"{damage}, and are left out",) if lost else ())

    def digest(self) -> bytes:
        return digest_of("video file", self._background, self._blob.sha256, self._stamps.data)

    def _decode(self, indices: list[int]) -> Iterator[Pixels]:
        clock = DecodeClock(self.limits)
        for pixels in self._frames(indices, clock):
            clock.pause()
            yield pixels
            clock.resume()

    def _pixels(self, frame: av.VideoFrame, track: Track) -> Pixels:
        """Recordings of calls and windows change size midway."""
        return fitted(self._pictures.of(frame, track.pixel_aspect), (self.width, self.height))

    def _frames(self, indices: list[int], clock: DecodeClock) -> Iterator[Pixels]:
        done = 0
        with open_track(self._blob, self.limits) as track:
            for frame in seek_frames(track, self._stamps, self._keyframes, indices, clock):
                yield self._pixels(frame, track)
                done += 1
        if done < len(indices):
            yield from self._frames_without_seeking(indices[done:], clock)

    def _frames_without_seeking(self, indices: list[int], clock: DecodeClock) -> Iterator[Pixels]:
        """Tells a misleading index from real damage, and finds all damage so that one new plan suffices."""
        pending = self._stamps[indices[::-1]].tolist()
        sound = np.zeros(self.frame_count, bool)
        with open_track(self._blob, self.limits) as track:
            for frame in every_frame(track, clock):
                while pending[-1] == frame.pts:
                    yield self._pixels(frame, track)
                    pending.pop()
                    if not pending:
                        return
                if frame.pts is not None:
                    index = np.searchsorted(self._stamps, frame.pts)
                    sound[index : index + 1] |= self._stamps[index : index + 1] == frame.pts
        sound[np.searchsorted(self._stamps, pending[-1])] = False  # It may have come out of order.
        rest = copy.copy(self)
        rest._set_frames(self._stamps[sound], self.times[sound], self._lost + int((~sound).sum()))
        raise FramesLost(f"a chosen frame cannot be decoded: {rest.notes[-1]}", rest)
