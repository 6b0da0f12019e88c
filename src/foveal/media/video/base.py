"""What every video offers, whether it is a file or frames handed over."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Pixels

_ROUNDING_SECONDS = 1e-6


class Video(ABC):
    width: int
    height: int
    frame_count: int
    source_frame_count: int
    """Frames in the clip that these were taken from."""
    times: NDArray[np.float64] | None
    """[frame_count] seconds at which each frame appears, ascending. None if no rate is known."""
    fps: float | None
    """The source's average rate."""
    duration: float | None
    is_encoded: bool
    notes: tuple[str, ...]
    """What the user should be told about how the video was read."""
    doubts: tuple[str, ...] = ()
    """Those of the notes which mean that frames are missing."""
    limits: MediaLimits

    @property
    def own_fps(self) -> float | None:
        """The average rate of these frames, by their times."""
        return self.fps

    @property
    def sampled_fps(self) -> float | None:
        """The rate that a model is told when it gets all of these frames."""
        return self.fps

    @abstractmethod
    def digest(self) -> bytes:
        """SHA-256 over everything that shapes the frames and their times."""

    def frames_at(self, seconds: Sequence[float]) -> list[int]:
        """The frame on show at each time; before the start that is the first, and past the end the last."""
        if self.times is None:
            raise MediaError("these frames have no times; pass them as (frames, metadata) with an fps")
        moments = np.asarray(seconds, np.float64) + _ROUNDING_SECONDS
        return [max(0, int(shown) - 1) for shown in np.searchsorted(self.times, moments, side="right")]

    def decode(self, indices: Sequence[int]) -> Iterator[Pixels]:
        """One [height, width, 3] array of the caller's own for each index. Indices ascend and may repeat."""
        chosen = [int(index) for index in indices]
        if chosen != sorted(chosen) or (chosen and not 0 <= chosen[0] <= chosen[-1] < self.frame_count):
            raise ValueError(f"frame indices must ascend within 0..{self.frame_count - 1}")
        self.limits.check_frames_kept(len(set(chosen)))
        return self._decode(chosen) if chosen else iter(())

    @abstractmethod
    def _decode(self, indices: list[int]) -> Iterator[Pixels]: ...


class FramesLost(MediaError):
    """A chosen frame cannot be decoded. Choose again from `video`, the same clip without its lost frames."""

    def __init__(self, message: str, video: Video) -> None:
        super().__init__(message)
        self.video = video
