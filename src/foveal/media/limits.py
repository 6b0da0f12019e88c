"""Ceilings on what one image, video or document may cost."""

import time
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.options.base import Options, checked_as

# Resizing takes 50 bytes for each pixel of a side, so a long strip would cost far more than its area.
MAX_SIDE = 2**20
_Amount = Annotated[float, Field(gt=0)]
_Count = Annotated[int, checked_as(_Amount)]  # so that 5e7 is taken too


def beyond(limit: str, message: str) -> MediaError:
    return MediaError(f"{message} ({limit})", limit=limit)


@dataclass(frozen=True)
class MediaLimits(Options):
    """Each applies to one item. The defaults lie above what cameras and phones produce."""

    _name, _is_config = "media_limits", True

    max_image_bytes: Annotated[_Count, "Limit the file of an image or a document."] = 256 * 2**20
    max_video_bytes: Annotated[_Count, "Limit a local video file, which is streamed."] = 64 * 2**30
    max_video_bytes_in_memory: Annotated[_Count, "Limit a video that is downloaded or inline."] = 2 * 2**30
    max_pixels: Annotated[_Count, "Limit an image or a frame. Phones give up to 200 million."] = 250_000_000
    max_frames: Annotated[_Count, "Limit the frames that are taken from one video."] = 4096
    max_frames_walked: Annotated[_Count, "Limit all of a video's frames: 12 hours at 60 fps."] = 2_600_000
    decode_seconds: Annotated[_Amount, "Limit the time to read a video or a HEIC, or to draw a page."] = 600.0
    max_decode_bytes: Annotated[_Count, "Limit the memory of the process that decodes an item."] = 2 * 2**30
    fetch_seconds: Annotated[_Amount, "Limit the time for one download, with its redirects."] = 120.0
    max_pages: Annotated[_Count, "Limit the pages that are taken from one file part."] = 100

    def check_pixels(self, width: int, height: int) -> None:
        if width < 1 or height < 1:
            raise MediaError(f"a picture of {width}x{height} has no pixels")
        if width * height > self.max_pixels:
            raise beyond("max_pixels", f"{width}x{height} pixels exceed the limit of {self.max_pixels:,}")
        if max(width, height) > MAX_SIDE:
            raise MediaError(f"{width}x{height} pixels exceed the limit of {MAX_SIDE:,} on a side")

    def check_frames_kept(self, count: int) -> None:
        if count > self.max_frames:
            raise beyond("max_frames", f"{count:,} frames exceed the limit of {self.max_frames:,}")

    def check_frames_walked(self, count: int) -> None:
        if count > self.max_frames_walked:
            raise beyond(
                "max_frames_walked", f"the video has more frames than the limit of {self.max_frames_walked:,}"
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
            raise beyond(self.name, f"the data exceed the limit of {self.size:,} bytes")


class DecodeClock:
    """Counts down `decode_seconds`. It can be paused, since a consumer's time is not the decoder's."""

    def __init__(self, limits: MediaLimits, work: str = "reading the video") -> None:
        self._allowed, self.work = limits.decode_seconds, work
        self._spent = 0.0
        self._since = time.monotonic()

    def pause(self) -> None:
        self._spent += time.monotonic() - self._since

    def resume(self) -> None:
        self._since = time.monotonic()

    def check(self) -> None:
        check_cancelled()
        if self._spent + time.monotonic() - self._since > self._allowed:
            raise beyond("decode_seconds", f"{self.work} took more than {self._allowed:g} s")
