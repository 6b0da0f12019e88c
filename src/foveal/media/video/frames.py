"""A video handed over as frames, with or without metadata about the clip they came from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError, naming
from foveal.media.arrays import channels_last, check_levels, is_array
from foveal.media.blobs import digest_of
from foveal.media.errors import blaming_input, excerpt
from foveal.media.image import ArrayImage, Image, open_image
from foveal.media.limits import DecodeClock
from foveal.media.pixels import Colour, Pixels
from foveal.media.sources import MediaAccess
from foveal.media.video.base import Video

_TIMING_KEYS = ("fps", "duration", "total_num_frames", "frames_indices")
_DESCRIPTIVE_KEYS = ("width", "height", "video_backend")


def has_metadata(source: Sequence[object]) -> bool:
    """Whether this is (frames, metadata), and not two frames or two videos."""
    if len(source) != 2:
        return False
    last = source[1]
    return last is None or isinstance(last, Mapping) or any(hasattr(last, key) for key in _TIMING_KEYS)


class FrameList(Video):
    is_encoded = False

    def __init__(self, frames: Any, metadata: object, access: MediaAccess, background: Colour) -> None:
        self.limits = access.limits
        self._frames = _open_frames(frames, access, background)
        self.width, self.height = self._frames[0].width, self._frames[0].height
        self.frame_count = len(self._frames)
        self.notes = tuple(dict.fromkeys(f"in a frame, {n}" for frame in self._frames for n in frame.notes))
        self._read_metadata(metadata)

    def _read_metadata(self, metadata: object) -> None:
        if isinstance(metadata, Mapping):
            given = {key: metadata[key] for key in metadata}
        else:
            given = {key: getattr(metadata, key, None) for key in _TIMING_KEYS}
        if unused := [str(key) for key in given if key not in _TIMING_KEYS + _DESCRIPTIVE_KEYS]:
            self.notes += (f"this metadata has no effect: {excerpt(', '.join(unused))}",)

        fps, duration, total = (_positive(given, key) for key in ("fps", "duration", "total_num_frames"))
        self._states_total = total is not None
        if has_indices := given.get("frames_indices") is not None:
            indices = _frame_indices(given["frames_indices"], self.frame_count)
        elif total is not None and round(total) > self.frame_count:
            indices = np.linspace(0, round(total) - 1, self.frame_count).round()
            self.notes += ("the metadata has no frames_indices, so the frames are taken to be evenly spread",)
        else:
            indices = np.arange(self.frame_count, dtype=np.float64)

        self._stride = float(indices[-1] - indices[0]) / max(1, self.frame_count - 1) or 1.0
        if has_indices and total is None:
            # With a rate, the last frame lasts as long as the others. Without one, it ends the duration.
            total = fps * duration if fps and duration else float(indices[-1]) + (self._stride if fps else 1)
        total = total or self.frame_count
        self.source_frame_count = max(1, round(total))
        self.fps = fps or (total / duration if duration else None)
        self.duration = duration or (total / fps if fps else None)
        self.times = indices / self.fps if self.fps else None
        if has_indices and not self.fps:
            self.notes += ("the metadata's frames_indices has no effect without its fps or duration",)

    @property
    def own_fps(self) -> float | None:
        return self.fps and self.fps / self._stride

    @property
    def sampled_fps(self) -> float | None:
        """transformers' reckoning, where the metadata allows it."""
        if self.fps and self._states_total:
            return self.frame_count / self.source_frame_count * self.fps
        return self.own_fps

    def digest(self) -> bytes:
        timing = self.fps, self.duration, self.source_frame_count
        times = None if self.times is None else self.times.data
        digests = []
        for index, frame in enumerate(self._frames):
            with naming("frame", index):
                digests.append(frame.digest())
        return digest_of("frames", timing, times, *digests)

    def _decode(self, indices: list[int]) -> Iterator[Pixels]:
        clock = DecodeClock(self.limits)
        for index in indices:
            clock.check()
            with naming("frame", index):
                pixels = self._frames[index].decode()
            clock.pause()
            yield pixels
            clock.resume()


def _open_frames(frames: Any, access: MediaAccess, background: Colour) -> list[Image]:
    limits = access.limits
    if is_stacked := is_array(frames):
        frames = channels_last(frames, has_frames=True)
    if len(frames) == 0:
        raise MediaError("the video has no frames")
    limits.check_frames_kept(len(frames))
    clock = DecodeClock(limits)
    images: list[Image] = []
    arrays = []
    for index, frame in enumerate(frames):
        clock.check()
        with naming("frame", index):
            if is_array(frame):
                arrays.append(frame if is_stacked else channels_last(frame))
                images.append(ArrayImage(arrays[-1], limits, background))
            else:
                images.append(open_image(frame, access, background=background))
            first, this = (f"{image.width}x{image.height}" for image in (images[0], images[-1]))
            if this != first:
                raise MediaError(f"it is {this}, but the first is {first}; all frames must have one size")
    check_levels(arrays)
    return images


def _positive(metadata: Mapping[Any, Any], key: str) -> float | None:
    if metadata.get(key) is None:
        return None
    with blaming_input(f"the metadata's {key} is not a number"):
        value = float(metadata[key])
    if not 0 < value < math.inf:
        raise MediaError(f"the metadata's {key} must be positive and finite, not {value:g}")
    return value


def _frame_indices(value: Any, frame_count: int) -> NDArray[np.float64]:
    with blaming_input("the metadata's frames_indices is not a list of numbers"):
        indices = np.array([float(index) for index in value])
    if len(indices) != frame_count:
        raise MediaError(f"the metadata has {len(indices)} frames_indices for {frame_count} frames")
    if not np.isfinite(indices).all() or indices[0] < 0 or (np.diff(indices) < 0).any():
        raise MediaError("the metadata's frames_indices must ascend from zero or above")
    return indices
