"""Turns a stream's decoded frames into what a player would show."""

import av
import numpy as np
import PIL.Image

from foveal.errors import MediaError
from foveal.media.cicp import Cicp
from foveal.media.ffmpeg import frame_samples
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, turn_upright, upright_size
from foveal.media.pixels import WHITE, Colour, Pixels, flatten


class Pictures:
    def __init__(self, orientation: int, limits: MediaLimits, background: Colour = WHITE) -> None:
        """All get the orientation of the first frame."""
        self._limits, self._background, self._orientation = limits, background, orientation

    def size_of(self, frame: av.VideoFrame, pixel_aspect: float) -> tuple[int, int]:
        return upright_size(self._square_pixel_size(frame, pixel_aspect), self._orientation)

    def of(self, frame: av.VideoFrame, pixel_aspect: float) -> Pixels:
        size = self._square_pixel_size(frame, pixel_aspect)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        colours = Cicp(frame.color_primaries, frame.color_trc)
        # swscale's quick way to packed RGB is two levels too dark, which HDR's steep curves would multiply.
        layout = "rgba" if has_alpha else "gbrp" if colours.needs_conversion else "rgb24"
        try:
            samples = frame_samples(frame, layout, size)
        except av.FFmpegError as error:
            raise MediaError(f"cannot convert the video's {frame.format.name} frames to RGB") from error
        if has_alpha or self._orientation != UPRIGHT or colours.needs_conversion:
            picture = colours.to_srgb(PIL.Image.fromarray(samples))
            return flatten(turn_upright(picture, self._orientation), self._background)
        return np.ascontiguousarray(samples)

    def _square_pixel_size(self, frame: av.VideoFrame, aspect: float) -> tuple[int, int]:
        """A viewer stretches non-square pixels. Ratios near one are left-overs of an encoder's rounding."""
        width = frame.width if abs(aspect - 1) < 0.02 else max(1, round(frame.width * aspect))
        self._limits.check_pixels(max(width, frame.width), frame.height)
        return width, frame.height
