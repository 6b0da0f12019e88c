"""An encoded video. It holds an index of time stamps, and reads the file again for each decode."""

import copy
from collections.abc import Iterator

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob, digest_of
from foveal.media.ffmpeg import frame_orientation, frame_samples
from foveal.media.limits import DecodeClock, MediaLimits
from foveal.media.orientation import UPRIGHT, turn_upright, upright_size
from foveal.media.pixels import Colour, Pixels, flatten
from foveal.media.video.base import FramesLost, Video
from foveal.media.video.decoder import every_frame, open_stream, seek_frames
from foveal.media.video.index import scan

_TOLERATED_LOSS = 0.2
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as numbered in H.273.


class VideoFile(Video):
    is_encoded = True
    times: NDArray[np.float64]

    def __init__(self, blob: Blob, limits: MediaLimits, background: Colour) -> None:
        self._blob, self.limits, self._background = blob, limits, background
        with open_stream(blob, limits) as (container, stream):
            found = scan(blob, container, stream, limits)
            self._stored_size = _square_pixel_size(found.first_frame, stream)
            self._orientation = frame_orientation(found.first_frame)
            self._colour_notes = _colour_notes(found.first_frame, stream)
            # A GIF's frames are painted over one another, whatever they are marked as.
            self._keyframes = found.keyframes[:0] if stream.codec_context.name == "gif" else found.keyframes
        self.width, self.height = upright_size(self._stored_size, self._orientation)
        limits.check_pixels(self.width, self.height)
        self.fps, self.duration = found.fps, found.duration
        self._set_frames(found.stamps, found.times, found.lost)

    def _set_frames(self, stamps: NDArray[np.int64], times: NDArray[np.float64], lost: int) -> None:
        damage = f"{lost:,} of {len(stamps) + lost:,} frames are damaged or missing"
        if not len(stamps) or lost > max(1, _TOLERATED_LOSS * (len(stamps) + lost)):
            raise MediaError(f"the video is too badly damaged: {damage}")
        self._stamps, self.times, self._lost = stamps, times, lost
        self.frame_count = self.source_frame_count = len(stamps)
        self.notes = self._colour_notes + ((f"{damage}, and are left out",) if lost else ())

    def digest(self) -> bytes:
        return digest_of("video file", self._background, self._blob.sha256, self._stamps.data)

    def _decode(self, indices: list[int]) -> Iterator[Pixels]:
        clock = DecodeClock(self.limits)
        for frame in self._frames(indices, clock):
            pixels = self._to_pixels(frame)
            clock.pause()
            yield pixels
            clock.resume()

    def _frames(self, indices: list[int], clock: DecodeClock) -> Iterator[av.VideoFrame]:
        done = 0
        with open_stream(self._blob, self.limits) as (container, stream):
            for frame in seek_frames(container, stream, self._stamps, self._keyframes, indices, clock):
                yield frame
                done += 1
        if done < len(indices):
            yield from self._frames_without_seeking(indices[done:], clock)

    def _frames_without_seeking(self, indices: list[int], clock: DecodeClock) -> Iterator[av.VideoFrame]:
        """Tells a misleading index from real damage, and finds all damage so that one new plan suffices."""
        pending = self._stamps[indices[::-1]].tolist()
        sound = np.zeros(self.frame_count, bool)
        with open_stream(self._blob, self.limits) as (container, stream):
            for frame in every_frame(container, stream, clock):
                while pending[-1] == frame.pts:
                    yield frame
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

    def _to_pixels(self, frame: av.VideoFrame) -> Pixels:
        self.limits.check_pixels(frame.width, frame.height)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        try:
            # Recordings of calls and windows change size midway.
            samples = frame_samples(frame, "rgba" if has_alpha else "rgb24", self._stored_size)
        except av.FFmpegError as error:
            raise MediaError(f"cannot convert the video's {frame.format.name} frames to RGB") from error
        if has_alpha or self._orientation != UPRIGHT:
            return flatten(turn_upright(PIL.Image.fromarray(samples), self._orientation), self._background)
        return np.ascontiguousarray(samples)


def _square_pixel_size(frame: av.VideoFrame, stream: av.VideoStream) -> tuple[int, int]:
    """A viewer stretches non-square pixels. Ratios near one are left-overs of an encoder's rounding."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return (frame.width if abs(aspect - 1) < 0.02 else max(1, round(frame.width * aspect))), frame.height


def _colour_notes(frame: av.VideoFrame, stream: av.VideoStream) -> tuple[str, ...]:
    notes = []
    if frame.color_trc in _HDR_TRANSFERS:
        notes.append("the video is HDR and is not tone-mapped, so its colours are paler than in a viewer")
    if any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items()):
        notes.append("the transparency of WebM video is not applied")
    return tuple(notes)
