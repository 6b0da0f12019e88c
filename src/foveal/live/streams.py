"""The frames of a file, a pipe, a network stream or a camera, which is opened again when it is lost."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, islice

import av
from av.stream import Discard

from foveal.errors import MediaError
from foveal.live.endings import Progress
from foveal.live.inputs import PICTURES, UNTIMED, Camera, Local, Remote, input_for, without_secrets
from foveal.live.replays import Replays
from foveal.live.source import Dropped, FrameSource, Pace, Shot
from foveal.media.errors import excerpt
from foveal.media.ffmpeg import frame_orientation
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour
from foveal.media.video.pictures import Pictures
from foveal.media.video.track import Track
from foveal.utils.notices import logger, notice_once

_LIVE_CODECS = ("rawvideo", "png", "webp")
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 8.0
_CAMERA_POLL_SECONDS = 0.002


class Stream(FrameSource):
    def __init__(
        self,
        name: str,
        timeout: float,
        fps: float,
        limits: MediaLimits,
        background: Colour,
        live: bool | None,
    ) -> None:
        """A URL that gives one picture is asked for `fps` of them a second."""
        super().__init__()
        self._fps, self._limits, self._background, self._live = fps, limits, background, live
        self._input, self._shown = input_for(name, timeout, limits, self.stopped), without_secrets(name)
        self._replays = Replays()
        self._has_begun = self._is_snapshot = self._keeps_clock = False
        self._first_pts: int | None = None
        self._began_at = self._polled_at = 0.0  # by the wall clock, and from then

    def events(self) -> Generator[Shot | Dropped]:
        """A live one is opened again whenever it ends, unless it has never given a frame."""
        is_lost, pause, self._began_at = False, _FIRST_RETRY_SECONDS, time.monotonic()
        while not self.stopped.is_set():
            failure = None
            try:
                with ExitStack() as stack:
                    for shot in self._shots(Track(self._input.open(stack), self._limits, *_LIVE_CODECS)):
                        if is_lost:
                            logger.warning("%s is back.", self._shown)
                        self._has_begun, is_lost, pause = True, False, _FIRST_RETRY_SECONDS
                        yield shot
            except (av.FFmpegError, OSError, MediaError) as error:
                failure = self._cause(error)
            if self.stopped.is_set():
                return
            if self._input.reader and self._input.reader.is_rewritten:
                notice_once(f"{self._shown} was written anew, and is followed from its start.")
                self._input.reader = None
                yield Dropped(keeps_clock=True)
            elif not (self._has_begun and self._is_reopened):
                if failure or not self._has_begun:
                    cause = failure or "it has no frame that can be decoded"
                    raise MediaError(f"Cannot read {self._shown}{' to its end' * self._has_begun}: {cause}.")
                return
            elif self._is_snapshot and not failure:
                self._await_poll()
            else:
                if not is_lost:
                    logger.warning("%s was lost (%s). Reconnecting.", self._shown, failure or "it ended")
                yield from self._lost_for(pause)
                is_lost, pause = True, min(2 * pause, _LAST_RETRY_SECONDS)

    @property
    def _is_reopened(self) -> bool:
        return self.pace != Pace.WAITS and not isinstance(self._input, Local)

    def _cause(self, error: av.FFmpegError | OSError | MediaError) -> str:
        if isinstance(error, MediaError):
            return str(error).removesuffix(".")
        if isinstance(error, av.error.ExitError):
            return f"it was silent for {self._input.patience:g} s"
        # The error's own text has the whole URL.
        return excerpt(error.strerror) + self._input.advice * isinstance(error, av.InvalidDataError)

    def _lost_for(self, seconds: float) -> Iterator[Dropped]:
        for _ in range(round(seconds / _FIRST_RETRY_SECONDS)):
            self.stopped.wait(_FIRST_RETRY_SECONDS)
            yield Dropped(self._keeps_clock)
        self._polled_at = time.monotonic() - self._began_at

    def _await_poll(self) -> None:
        """Polls keep to the times at which frames are taken, and miss those that a slow reply has passed."""
        now = time.monotonic() - self._began_at
        self._polled_at = math.ceil(now * self._fps) / self._fps
        self.stopped.wait(self._polled_at - now)

    def _shots(self, track: Track) -> Iterator[Shot]:
        is_hls, container = track.format == "hls", track.container
        if is_hls:
            for other in container.streams:  # or it would download every size
                other.discard = Discard.default if other is track.stream else Discard.all
            self._replays.reopen(has_ended=bool(container.duration))
        if not self._has_begun or (is_hls and container.duration):  # which it gets when the broadcast is over
            is_paced = self._live is not False or not isinstance(self._input, Local)
            self.pace = self._input.pace_of(container) if is_paced else Pace.WAITS
        frames = self._frames(track)
        if isinstance(self._input, Remote) and track.format in PICTURES:
            frames = self._noting_snapshots(frames)
        pictures, stamp = None, -math.inf
        self._first_pts = self._first_pts if is_hls else None
        for frame in frames:
            if is_hls and not self._replays.is_new(frame.pts):
                continue
            pictures = pictures or Pictures(frame_orientation(frame), self._limits, self._background)
            stamp = self._stamp(frame, track, stamp)
            yield Shot(stamp, partial(pictures.of, frame, track.pixel_aspect))

    def _noting_snapshots(self, frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        first = list(islice(frames, 1))
        if not first:
            raise MediaError("it has no frame that can be decoded")
        with suppress(av.FFmpegError):  # as which FFmpeg reports the end of a reply without a length
            first += islice(frames, 1)
        self._is_snapshot = len(first) == 1
        self.pace = Pace.LIVE if self._is_snapshot else self.pace
        return chain(first, frames)

    def _stamp(self, frame: av.VideoFrame, track: Track, before: float) -> float:
        is_timed_here = track.format in UNTIMED and self.pace == Pace.LIVE
        rate = None if is_timed_here else track.stream.average_rate or track.stream.guessed_rate
        self.rate, self._keeps_clock = float(rate) if rate else None, is_timed_here or track.format == "hls"
        if is_timed_here:
            return self._polled_at if self._is_snapshot else time.monotonic() - self._began_at
        if frame.pts is None:
            return max(0.0, before + 1 / (self.rate or 25))
        self._first_pts = frame.pts if self._first_pts is None else self._first_pts
        return _unrounded(float((frame.pts - self._first_pts) * track.tick), float(track.tick), self.rate)

    def _frames(self, track: Track) -> Iterator[av.VideoFrame]:
        progress, patience, deadline = Progress(track), self._input.patience, math.inf

        def check() -> None:
            """Silence is left to the read's own timeout, after which FFmpeg hands over its last packets."""
            nonlocal deadline
            if self.stopped.wait(_CAMERA_POLL_SECONDS * isinstance(self._input, Camera)):
                raise MediaError("it was closed")
            deadline = min(deadline, time.monotonic() + patience)
            if self._is_reopened and time.monotonic() > deadline:
                raise MediaError(f"it gave no frame that can be decoded for {patience:g} s")

        try:
            for packet in track.packets(check):
                if track.format == "hls":
                    self._replays.note(packet)
                progress.note(packet, len(frames := track.decode(packet)))
                if track.has_lost_frames:
                    notice_once(f"{self._shown} has damaged frames, which are left out.")
                if frames:
                    yield from frames
                    deadline = math.inf
                elif progress.undecoded_seconds > patience and not self._is_reopened:
                    notice_once(f"{self._shown} has over {patience:g} s of frames that cannot be decoded.")
        except av.FFmpegError:
            yield from track.decode(None)
            raise
        yield from track.decode(None)
        if not self._is_reopened:
            progress.check_end(self._input.reader)


def _unrounded(seconds: float, tick: float, rate: float | None) -> float:
    """Containers round stamps to their tick, which a constant rate undoes, as for a whole file."""
    if not rate:
        return seconds
    exact = round(seconds * rate) / rate
    return exact if abs(exact - seconds) <= min(tick, 0.25 / rate) else seconds
