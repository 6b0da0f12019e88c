"""Turns a stream's decoded frames into what a player would show."""

import av
import numpy as np
import PIL.Image

from foveal.errors import MediaError
from foveal.media.ffmpeg import frame_orientation, frame_samples
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, turn_upright, upright_size
from foveal.media.pixels import Colour, Pixels, flatten

_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as numbered in H.273.


class Pictures:
    """All get the size and the orientation of the first frame."""

    def __init__(
        self, first: av.VideoFrame, stream: av.VideoStream, limits: MediaLimits, background: Colour
    ) -> None:
        self._limits, self._background = limits, background
        self._stored_size, self._orientation = _square_pixel_size(first, stream), frame_orientation(first)
        self.size, self.notes = (
            upright_size(self._stored_size, self._orientation),
            _colour_notes(first, stream),
        )
        limits.check_pixels(*self.size)

    def of(self, frame: av.VideoFrame) -> Pixels:
        self._limits.check_pixels(frame.width, frame.height)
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
