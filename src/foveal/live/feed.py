"""Reads a source on a thread of its own, and holds one window ready for the model."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import takewhile

from foveal.live.source import Dropped, FrameSource, Pace, Shot
from foveal.live.windows import Schedule, Window, changed_only, windows_of

_JOIN_SECONDS = 1.0  # a read from the network cannot be interrupted, and ends by itself


class Feed:
    def __init__(self, source: FrameSource, schedule: Schedule, live: bool | None) -> None:
        """`live` overrules the source on whether windows may be skipped."""
        self.source, self._schedule, self._live = source, schedule, live
        self._changed = threading.Condition()
        self._ready: Window | None = None
        self._taker: Future[Window | None] | None = None
        self._ending = Future[None]()
        self._zero: float | None = None  # the wall clock at the source's time 0
        self._thread = threading.Thread(target=self._read, name="foveal-watch", daemon=True)
        self._thread.start()

    def take(self) -> Future[Window | None]:
        """The next window, or None at the end."""
        with self._changed:
            taker = self._taker = Future()
            taker.set_running_or_notify_cancel()  # so that it can always be given a result
            self._hand_over()
        return taker

    def stop(self) -> None:
        with self._changed:
            self.source.stopped.set()
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        if threading.current_thread() is not self._thread:  # the collector may close a watch on any thread
            self._thread.join(_JOIN_SECONDS)

    def _read(self) -> None:
        try:
            with closing(self.source.events()) as events:
                windows = windows_of(self._timed(events), self._schedule)
                for window in windows if self._schedule.least_change is None else changed_only(windows):
                    self._offer(window)
            self._ending.set_result(None)
        except BaseException as error:
            self._ending.set_exception(error)
        with self._changed:
            self._hand_over()

    def _timed(self, events: Iterator[Shot | Dropped]) -> Iterator[Shot | Dropped]:
        for event in takewhile(lambda _: not self.source.stopped.is_set(), events):
            self._zero = self._zero or time.monotonic()
            yield event

    def _offer(self, window: Window) -> None:
        """It takes the place of one that the model has not come to, unless the source can wait."""
        pace = self.source.pace if self._live is None else Pace.LIVE if self._live else Pace.WAITS
        now = time.monotonic()
        # A jump in the stamps is no reason to wait for that long.
        self._zero = max((self._zero or now) - window.gap, min(self._zero or now, now - window.end))
        patience = {Pace.WAITS: None, Pace.BURSTS: self._zero + window.end - now, Pace.LIVE: 0.0}[pace]
        with self._changed:
            self._changed.wait_for(lambda: not self._ready or self.source.stopped.is_set(), patience)
            self._ready = window.in_place_of(self._ready, skipped=1) if self._ready else window
            self._hand_over()

    def _hand_over(self) -> None:
        if (taker := self._taker) and (self._ready or self._ending.done()):
            window, self._ready, self._taker = self._ready, None, None
            self._changed.notify_all()
            if window is None and (error := self._ending.exception()):
                taker.set_exception(error)
            else:
                taker.set_result(window)
