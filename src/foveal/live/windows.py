"""Cuts a source into windows, and takes their frames as a request for that part of a file would."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import PIL.Image

from foveal.errors import MediaError
from foveal.live.source import Dropped, Shot
from foveal.media.pixels import Pixels, fitted
from foveal.utils.notices import logger, notice_once

_SLACK = 1e-6  # 0.1 * 30 is a little over 3
_GAP_SECONDS = 2.0  # without a frame, beyond which that is reported
_CELLS = 32  # a side of the grid whose mean colours tell a change, and not a sensor's noise


@dataclass(frozen=True, eq=False)
class Frame:
    time: float
    pixels: Pixels
    scene: int  # counts the changes so far


@dataclass(frozen=True)
class Window:
    start: float
    end: float
    frames: tuple[Frame, ...]
    gap: float = 0.0
    skipped: int = 0
    unchanged: int = 0

    def in_place_of(self, earlier: "Window", *, skipped: int = 0, unchanged: int = 0) -> Self:
        return replace(
            self,
            gap=self.gap + earlier.gap,
            skipped=self.skipped + earlier.skipped + skipped,
            unchanged=self.unchanged + earlier.unchanged + unchanged,
        )


@dataclass(frozen=True)
class Schedule:
    every: float
    length: float  # of a window
    fps: float
    least_change: float | None  # as a share of full brightness, if windows without one are left out


class _Clock:
    """Seconds from the first frame. It never runs back, and goes on while a connection is lost."""

    def __init__(self) -> None:
        self.now, self.step, self.is_lost = -math.inf, 0.0, False
        self._origin: tuple[float, float] | None = None  # a stamp, and its time
        self._began_at = self._heard_at = time.monotonic()
        self._resumes_from = 0.0

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard_at

    def lose(self, *, keeps_clock: bool) -> None:
        """A connection's first frame is about as old as the connection, however late it is handed over."""
        if self.now == -math.inf:
            return
        self.is_lost, self._resumes_from = True, self.now + max(self.step, self.silence)
        if not keeps_clock:  # The wall clock keeps the errors of many connections from adding up.
            self._origin, self._resumes_from = (
                None,
                max(self._resumes_from, time.monotonic() - self._began_at),
            )

    def advance(self, stamp: float) -> float:
        """Gives the seconds since the last frame."""
        before = self.now
        if self._origin is None or (self.is_lost and stamp - self._origin[0] + self._origin[1] <= before):
            self._origin = stamp, self._resumes_from
        elif stamp - self._origin[0] + self._origin[1] < before:
            notice_once("The source's clock jumped back. Times go on from where they were.")
            self._origin = stamp, before + self.step
        self.now, self._heard_at = stamp - self._origin[0] + self._origin[1], time.monotonic()
        since = self.now - before if before > -math.inf else 0.0
        if not self.is_lost and (0 < since <= max(_GAP_SECONDS, 2 * self.step) or not self.step):
            self.step = since
        self.is_lost = False
        return since


class _Windows:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._clock, self._frames = schedule, _Clock(), deque[Frame]()
        self._number, self._tick = 1, -1  # of the next window, and of the last frame taken
        self._gap, self._has_news = 0.0, False
        self._scene, self._cells = 0, np.empty(0)

    @property
    def _end(self) -> float:
        return round(self._number * self._schedule.every, 6)

    @property
    def _start(self) -> float:
        return max(0.0, round(self._end - self._schedule.length, 6))

    def add(self, shot: Shot) -> Iterator[Window]:
        was_lost = self._clock.is_lost
        since, now = self._clock.advance(shot.stamp), self._clock.now
        # Its pixels come first, since its maker may reuse them while a window waits for the model.
        tick, frame = math.floor(now * self._schedule.fps + _SLACK), None
        coming = math.floor(now / self._schedule.every + _SLACK) + 1  # the first window that ends after it
        if tick > self._tick and now >= coming * self._schedule.every - self._schedule.length - _SLACK:
            frame = self._frame(now, shot.pixels())
        while self._number < coming:
            if self._has_news or not was_lost:
                yield from self._close(self._end)
            self._number = self._number + 1 if self._frames and not was_lost else coming
        if was_lost or since > max(_GAP_SECONDS, 2 * self._clock.step):
            self._gap += since
        self._tick = tick
        if frame:
            self._frames.append(frame)
            self._has_news = True

    def interrupt(self, loss: Dropped) -> Iterator[Window]:
        """The frames before a loss are answered when their window is due, as the source may never return."""
        if self._has_news and self._clock.now + self._clock.silence >= self._end:
            yield from self.finish()
        self._clock.lose(keeps_clock=loss.keeps_clock)

    def finish(self) -> Iterator[Window]:
        end = round(self._clock.now + (self._clock.step or 1 / self._schedule.fps), 6)
        if self._has_news or (end >= self._end and not self._clock.is_lost):
            yield from self._close(min(end, self._end))
        elif 0 < end <= self._start:
            logger.warning(
                "The frames stop at %g s, before the next window begins at %g s.", end, self._start
            )

    def _close(self, end: float) -> Iterator[Window]:
        while self._frames and self._frames[0].time < self._start - _SLACK:
            self._frames.popleft()
        if self._frames:
            gap, self._gap, self._has_news = self._gap, 0.0, False
            # A model takes frames of one size. Those that are kept stay as they came, as it may change back.
            height, width, _ = self._frames[-1].pixels.shape
            frames = (replace(frame, pixels=fitted(frame.pixels, (width, height))) for frame in self._frames)
            yield Window(self._start, end, tuple(frames), round(gap, 6))

    def _frame(self, now: float, pixels: Pixels) -> Frame:
        if (least := self._schedule.least_change) is not None:
            grid = PIL.Image.fromarray(pixels).resize((_CELLS, _CELLS), PIL.Image.Resampling.BOX)
            cells = np.asarray(grid, np.float32) / 255
            # Against the last change, and not the last frame, so that a slow one adds up.
            if not self._cells.size or np.abs(cells - self._cells).max() > least:
                self._scene, self._cells = self._scene + 1, cells
        return Frame(now, pixels, self._scene)


def windows_of(events: Iterable[Shot | Dropped], schedule: Schedule) -> Iterator[Window]:
    """A window that would have no frames is left out."""
    windows = _Windows(schedule)
    try:
        for event in events:
            yield from windows.add(event) if isinstance(event, Shot) else windows.interrupt(event)
    except MediaError:  # What came before the failure is still answered.
        yield from windows.finish()
        raise
    yield from windows.finish()


def changed_only(windows: Iterable[Window]) -> Iterator[Window]:
    """The first still window after a change is kept, as its answer then stands for the rest."""
    still: set[int] = set()
    left_out: Window | None = None
    for window in windows:
        window = window.in_place_of(left_out, unchanged=1) if left_out else window
        scenes = {frame.scene for frame in window.frames}
        left_out = window if scenes == still and not window.gap else None
        if not left_out:
            still = scenes if len(scenes) == 1 else set()
            yield window
    if left_out:
        logger.info(
            "Nothing changed in the last %d windows, until %g s.", left_out.unchanged + 1, left_out.end
        )
