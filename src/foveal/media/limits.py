"""Ceilings on what one image or video may cost."""

import math
import time
from dataclasses import dataclass, fields

from foveal.errors import ConfigError, MediaError
from foveal.media.scope import current_scope

# Resizing takes 50 bytes for each pixel of a side, so a long strip would cost far more than its area.
MAX_SIDE = 2**20


@dataclass(frozen=True)
class MediaLimits:
    """Each applies to one item. The defaults lie above what cameras and phones produce."""

    max_image_bytes: int = 256 * 2**20
    max_video_bytes: int = 64 * 2**30
    """Of a local file, which is streamed."""
    max_video_bytes_in_memory: int = 2 * 2**30
    """Of a video that is downloaded or sent inline, and so held whole."""
    max_pixels: int = 250_000_000
    """Of an image or of one frame. The largest phone sensors give 200 million."""
    max_frames: int = 4096
    """Frames taken from one video."""
    max_frames_walked: int = 2_600_000
    """Frames that a video may hold: twelve hours at 60 a second."""
    decode_seconds: float = 600.0
    """Time spent scanning a video, and again decoding its chosen frames."""
    fetch_seconds: float = 120.0
    """Time for one download, with its redirects."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ConfigError(f"the media limit {field.name} must be a positive number, not {value!r}")

    def check_pixels(self, width: int, height: int) -> None:
        if width < 1 or height < 1:
            raise MediaError(f"a picture of {width}x{height} has no pixels")
        if width * height > self.max_pixels:
            raise MediaError(f"{width}x{height} pixels exceed the limit of {self.max_pixels:,} (max_pixels)")
        if max(width, height) > MAX_SIDE:
            raise MediaError(f"{width}x{height} pixels exceed the limit of {MAX_SIDE:,} on a side")

    def check_frames_kept(self, count: int) -> None:
        if count > self.max_frames:
            raise MediaError(f"{count:,} frames exceed the limit of {self.max_frames:,} (max_frames)")

    def check_frames_walked(self, count: int) -> None:
        if count > self.max_frames_walked:
            raise MediaError(
                f"the video has more frames than the limit of {self.max_frames_walked:,} (max_frames_walked)"
            )

    def byte_limit(self, *names: str) -> "ByteLimit":
        """The tightest of the named limits."""
        return min(ByteLimit(getattr(self, name), name) for name in names)


@dataclass(frozen=True, order=True)
class ByteLimit:
    """A cap on bytes, with the name of the setting that raises it."""

    size: int
    name: str

    def check(self, size: int) -> None:
        if size > self.size:
            raise MediaError(f"the data exceed the limit of {self.size:,} bytes ({self.name})")


class DecodeClock:
    """Counts down `decode_seconds`. It can be paused, since a consumer's time is not the decoder's."""

    def __init__(self, limits: MediaLimits) -> None:
        self._allowed = limits.decode_seconds
        self._spent = 0.0
        self._since = time.monotonic()

    def pause(self) -> None:
        self._spent += time.monotonic() - self._since

    def resume(self) -> None:
        self._since = time.monotonic()

    def check(self) -> None:
        current_scope().check()
        if self._spent + time.monotonic() - self._since > self._allowed:
            raise MediaError(f"reading the video took more than {self._allowed:g} s (decode_seconds)")
