"""Chooses a video's frames, by presentation time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foveal import checks
from foveal.errors import RequestError
from foveal.media.video import Video
from foveal.prompt.processor import Clip, Options, Processor, Timeline

FRAME_OPTIONS = frozenset({"fps", "num_frames", "do_sample_frames", "start", "end"})
_SLACK = 1e-6  # ticks: 0.1 * 30 is a little over 3


class FrameChoice:
    def __init__(self, video: Video, options: Options, processor: Processor) -> None:
        self._video, self._processor = video, processor
        # vLLM writes -1 for "not set".
        given = {name: options[name] for name in FRAME_OPTIONS & options.keys()}
        for name in ("fps", "num_frames"):
            if isinstance(given.get(name), int | float) and given[name] == -1:
                del given[name]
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
        if video.times is None or video.fps is None or video.duration is None:
            rate = self._fps or processor.bare_frames_fps
            self._times = np.arange(video.frame_count) / rate
            duration = video.frame_count / rate
        else:
            self._times, duration = video.times, video.duration
            rate = video.frame_count / video.source_frame_count * video.fps
            if video.is_encoded:  # lost frames keep their places, or the clip's end would be out of reach
                frames = max(frames, round(duration * rate))
        self._timeline = Timeline(frames, rate, duration)
        self._start = checks.number("start", given.get("start", 0), 0)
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
        rate = self._timeline.fps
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
        else:
            count = self._processor.count_frames(timeline, self._fps or self._processor.video_fps)
        count = max(1, min(count, self._video.frame_count, ceiling or count))
        indices = self._processor.spread_frames(timeline, count)
        if self._video.is_encoded:  # its frames need not be evenly spaced
            indices = self._video.frames_at([index / timeline.fps for index in indices])
        if self._processor.frames_per_unit == 1:  # in pairs, a repeat keeps the rest in step with the clock
            indices = sorted(set(indices))
        clip = self._clip(indices, len(indices) / timeline.frames * timeline.fps)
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
        rate = min(rate, self._timeline.fps)
        if ceiling is None and self.is_flexible:  # a long window is thinned, not refused
            ceiling = int(self._video.limits.max_frames)
        while ceiling is not None and len(self._ticks(rate)) > ceiling:
            rate /= 2  # what remains stays on the same clock
        self._video.limits.check_frames_kept(len(self._ticks(rate)))
        moments = [tick / rate for tick in self._ticks(rate)] or [self._start]
        if self._video.times is None:
            return self._clip([int(moment * self._timeline.fps + _SLACK) for moment in moments], rate)
        return self._clip(self._video.frames_at(moments), rate)

    def _ticks(self, rate: float) -> range:
        step = self._processor.frames_per_unit
        first, stop = (math.ceil(moment * rate - _SLACK) for moment in (self._start, self._end))
        return range(-(-first // step) * step, stop) or range(first, stop)

    def _clip(self, indices: Sequence[int], rate: float) -> Clip:
        self._video.limits.check_frames_kept(len(indices))
        times = [float(self._times[index]) for index in indices]
        assumed = self._video.times is None and self._fps is None
        span = self._end - self._start
        return Clip(self._video, list(indices), times, rate, span, self._windowed, rate_is_assumed=assumed)
