"""Chooses a video's frames, by presentation time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from foveal.errors import RequestError
from foveal.media.video import Video
from foveal.options import checks
from foveal.prompt.processor import Clip, Options, Processor, Timeline

FRAME_OPTIONS = frozenset({"fps", "num_frames", "do_sample_frames", "start", "end"})
_LONGEST = 1e9  # seconds
_SLACK = 1e-6  # ticks: 0.1 * 30 is a little over 3


def is_set(options: Options, name: str) -> bool:
    """vLLM writes -1 for a rate or a count that is not set."""
    is_blank = (
        name in ("fps", "num_frames") and isinstance(value := options.get(name), int | float) and value == -1
    )
    return name in options and not is_blank


class FrameChoice:
    def __init__(self, video: Video, options: Options, processor: Processor) -> None:
        self._video, self._processor = video, processor
        given = {name: options[name] for name in FRAME_OPTIONS if is_set(options, name)}
        self._fps = checks.number("fps", given["fps"], 1e-6, 1e4) if "fps" in given else None
        self._ceiling = (
            checks.integer("num_frames", given["num_frames"], 1) if "num_frames" in given else None
        )
        self._windowed = "start" in given or "end" in given

        # Frames that are handed over have been chosen already, unless an option says otherwise. If they
        # come without times, `fps` is the rate that they were taken at.
        asked = self._windowed or self._ceiling is not None
        default = asked or video.is_encoded or (self._fps is not None and video.times is not None)
        self._samples = checks.boolean("do_sample_frames", given.get("do_sample_frames", default))
        if asked and not self._samples:
            raise RequestError(
                "num_frames, start and end cannot go with do_sample_frames=False.", "do_sample_frames"
            )

        frames = video.frame_count
        rate = video.own_fps or self._fps or processor.bare_frames_fps
        self._times = np.arange(frames) / rate if video.times is None else video.times
        self._sampled_fps = video.sampled_fps or rate
        covered = duration = video.duration or frames / rate
        if video.is_encoded:  # lost frames keep their places, or the clip's end would be out of reach
            frames = max(frames, round(duration * rate))
        elif frames < video.source_frame_count:  # they may show only a part of their source
            covered = min(duration, frames / rate)
        self._timeline = Timeline(frames, rate, covered)
        self.duration = duration
        start = checks.number("start", given.get("start", 0), -_LONGEST)
        self._start = max(0.0, duration + start) if start < 0 else start
        if self._start >= duration:
            raise RequestError(
                f"start={self._start:g} lies past the video's end, at {duration:g} s.", "start"
            )
        self._end = min(duration, checks.number("end", given.get("end", duration), self._start, above=True))

    @property
    def is_flexible(self) -> bool:
        """Whether the number of frames is the engine's to lower."""
        return self._samples and self._fps is None and self._ceiling is None

    def clip(self, ceiling: int | None = None) -> Clip:
        """`ceiling` lowers the number of frames further than the options do."""
        if not self._samples:
            return self._every_frame()
        choose = self._window if self._windowed else self._spread
        wanted = choose(self._ceiling)
        if ceiling is None or ceiling >= len(wanted.indices):
            return wanted
        return replace(choose(ceiling), thinned_from=len(wanted.indices))

    def _every_frame(self) -> Clip:
        rate = self._sampled_fps
        clip = self._clip(range(self._video.frame_count), rate)
        if self._fps is None or math.isclose(self._fps, rate, rel_tol=0.01):
            return clip
        note = f"fps={self._fps:g} has no effect: every frame is taken, and their times give {rate:.3g} fps"
        return replace(clip, notes=(note,))

    def _spread(self, ceiling: int | None) -> Clip:
        """By the family's rule, over the whole video."""
        timeline = self._timeline
        if self._fps is None and self._ceiling is not None:
            count = self._ceiling
        elif self._fps is None and self._processor.default_frames:
            count = self._processor.default_frames
        else:
            count = self._processor.count_frames(timeline, self._fps or self._processor.video_fps)
        count = max(1, min(count, self._video.frame_count, ceiling or count))
        indices = self._processor.spread_frames(timeline, count)
        if self._video.is_encoded:  # its frames need not be evenly spaced
            indices = self._video.frames_at([index / timeline.fps for index in indices])
        elif count < timeline.frames:  # the nearest, since their times were rounded to the source's frames
            moments = self._times[0] + np.asarray(indices) / timeline.fps
            indices = np.searchsorted((self._times[:-1] + self._times[1:]) / 2, moments).tolist()
        if self._processor.frames_per_unit == 1:  # in pairs, a repeat keeps the rest in step with the clock
            indices = sorted(set(indices))
        clip = self._clip(indices, len(indices) / timeline.frames * self._sampled_fps)
        if (
            self._fps is not None
            and ceiling is None
            and count < min(int(timeline.duration * self._fps), timeline.frames) - 1
        ):
            return replace(
                clip, notes=(f"the model's rule takes at most {count} frames, fewer than fps asks for",)
            )
        return clip

    def _window(self, ceiling: int | None) -> Clip:
        """Frames and units lie on a grid of the video's own clock, so that windows share units."""
        span = self._end - self._start
        rate = self._fps or (self._ceiling / span if self._ceiling else self._processor.video_fps)
        rate = min(rate, self._peak_rate())
        first, stop = np.searchsorted(self._times, [self._start - _SLACK, self._end - _SLACK]).tolist()
        if first == stop:
            return self._empty_window(rate)
        times = self._times[first:stop]
        if ceiling is None and self.is_flexible:  # a long window is thinned, not refused
            ceiling = int(self._video.limits.max_frames)
        while ceiling is not None and len(self._ticks(times, rate)) > ceiling:
            rate /= 2  # what remains stays on the same clock
        ticks = self._ticks(times, rate)
        self._video.limits.check_frames_kept(len(ticks))
        # A tick takes the first frame before the next tick, or else the one that is still on show.
        own = _ticks_of(times, rate)
        indices = np.minimum(np.searchsorted(own, ticks), np.searchsorted(own, ticks, side="right") - 1)
        return self._clip((first + indices).tolist() or [first], rate)

    def _peak_rate(self) -> float:
        """Of the whole video, so that it does not depend on the window."""
        gaps, average = np.diff(self._times), self._timeline.fps
        peak = 1 / float(gaps[gaps > 0].min(initial=math.inf))
        return peak if peak > 1.01 * average else average

    def _ticks(self, times: NDArray[np.float64], rate: float) -> Sequence[int]:
        """Those at which to take one of the window's frames, which appear at `times`."""
        own, step = _ticks_of(times, rate), self._processor.frames_per_unit
        first, stop = (math.ceil(moment * rate - _SLACK) for moment in (self._start, self._end))
        if step == 1:  # in pairs, a repeat keeps the rest in step with the clock
            distinct: list[int] = np.unique(own[own >= first]).tolist()
            return distinct
        first = max(first, int(own[0]))
        if not self._video.is_encoded:  # nothing says that the last one stayed on show
            stop = min(stop, int(own[-1]) + 1)
        return range(-(-first // step) * step, stop) or range(first, stop)

    def _empty_window(self, rate: float) -> Clip:
        cause = f"no frame appears between {self._start:g} and {self._end:g} s"
        if not self._video.is_encoded:
            raise RequestError(
                f"{cause}; they lie from {self._times[0]:g} to {self._times[-1]:g} s.", "start"
            )
        clip = self._clip(self._video.frames_at([self._start]), rate)
        return replace(clip, notes=(f"{cause}, so the one that is on show then is used",))

    def _clip(self, indices: Sequence[int], rate: float) -> Clip:
        self._video.limits.check_frames_kept(len(indices))
        times = [float(self._times[index]) for index in indices]
        assumed = self._video.times is None and self._fps is None
        span = self._end - self._start
        return Clip(self._video, list(indices), times, rate, span, self._windowed, rate_is_assumed=assumed)


def _ticks_of(times: NDArray[np.float64], rate: float) -> NDArray[np.int64]:
    """The last tick at or before each time."""
    return np.floor(times * rate + _SLACK).astype(np.int64)
