"""Files, pipes, network streams and cameras, through FFmpeg. Only a program's own user may name one."""

import os
import re
import stat
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import av
import certifi
from av.container import InputContainer
from av.stream import Discard

from foveal.errors import MediaError
from foveal.live.readers import GrowingReader, PipeReader
from foveal.live.replays import Replays
from foveal.live.source import Dropped, FrameSource, Pace, Shot
from foveal.media.errors import excerpt
from foveal.media.ffmpeg import decoder_options
from foveal.media.formats import HEAD_BYTES, format_of
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour
from foveal.media.video.decoder import decode_packet, video_stream
from foveal.media.video.pictures import Pictures
from foveal.utils.notices import logger, notice_once

_URL = re.compile(r"(https?|rtsps?)://", re.IGNORECASE)
_CAMERA = re.compile(r"camera:(\d+)|(/dev/video\d+|/dev/v4l/.+)")
_UNTIMED = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # whose frames are timed as they arrive
_FORMATS = ("mov", "matroska", "mpegts", "flv", "avi", "nut", "gif", "yuv4mpegpipe", *_UNTIMED)
_OF_BYTES = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS)}
_OF_NETWORKS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,crypto",  # so that no playlist names a file
    "format_whitelist": ",".join((*_FORMATS, "hls", "aac", "rtsp")),
    "rtsp_flags": "prefer_tcp",
    "tls_verify": "1",
}
_OF_MP4 = ". MP4 that is piped, or still being written, must be fragmented"
_PROBE_MICROSECONDS = "1000000"
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 8.0
_HLS_PATIENCE = 3  # times the timeout, as a playlist is silent for a whole segment


class Stream(FrameSource):
    def __init__(
        self, name: str, timeout: float, limits: MediaLimits, background: Colour, live: bool | None
    ) -> None:
        super().__init__()
        self._live = live
        self._name, self._timeout, self._limits, self._background = name, timeout, limits, background
        self._is_remote, self._camera = bool(_URL.match(name)), _CAMERA.fullmatch(name)
        self._shown = _without_secrets(name)
        self._is_hls = self._is_pipe = self._may_be_mp4 = False
        if "://" in name and not self._is_remote:
            raise MediaError(
                f"Cannot read {self._shown}: a stream's URL begins with http, https, rtsp or rtsps."
            )

    def events(self) -> Generator[Shot | Dropped]:
        """A live one is opened again whenever it ends, unless it has never given a frame."""
        has_begun, is_lost, pause = False, False, _FIRST_RETRY_SECONDS
        replays = Replays()
        while not self.stopped.is_set():
            cause, is_whole = "it ended", False
            try:
                with ExitStack() as stack:
                    container = self._open(stack)
                    if is_last := self._is_hls and bool(container.duration):  # the broadcast is over
                        self.pace = Pace.WAITS
                    replays.reopen(has_ended=is_last)
                    if not has_begun:
                        self.pace = self._pace_of(container)
                    for shot in self._shots(container, replays):
                        if is_lost:
                            logger.warning("%s is back.", self._shown)
                        has_begun, is_lost, pause = True, False, _FIRST_RETRY_SECONDS
                        yield shot
                    is_whole = True
            except (av.FFmpegError, OSError) as error:  # whose own text has the whole URL
                is_late = isinstance(error, av.error.ExitError)
                cause = f"it was silent for {self._timeout:g} s" if is_late else excerpt(error.strerror)
                cause += _OF_MP4 * (isinstance(error, av.InvalidDataError) and self._may_be_mp4)
            except MediaError as error:  # a camera may come back with only its sound, at first
                if not has_begun:
                    raise
                cause = str(error)
            if self.stopped.is_set():
                return
            if not has_begun:
                cause = "it has no frame that can be decoded" if is_whole else cause
                raise MediaError(f"Cannot read {self._shown}: {cause}.")
            if self.pace == Pace.WAITS or not (self._is_remote or self._camera):
                if not is_whole:
                    self._end_early(cause)
                return
            if not is_lost:
                logger.warning("%s was lost (%s). Reconnecting.", self._shown, cause)
                is_lost = True
                yield Dropped()
            self.stopped.wait(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def _end_early(self, cause: str) -> None:
        """A download that breaks has failed, but a file may be as a killed recorder left it."""
        if self._is_remote:
            raise MediaError(f"Cannot read {self._shown}: {cause}.")
        logger.warning("%s ends early: %s.", self._shown, cause)

    def _open(self, stack: ExitStack) -> InputContainer:
        target: Any = self._name
        keywords: dict[str, Any] = {}
        if self._is_remote:
            own = _OF_NETWORKS | {"ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where()}
            is_playlist = self._is_hls or ".m3u8" in self._name
            keywords["timeout"] = self._timeout * (_HLS_PATIENCE if is_playlist else 1)
        elif self._camera:
            number, path = self._camera.groups()
            on_mac, own = sys.platform == "darwin", {}
            target, keywords["format"] = (
                (number, "avfoundation") if on_mac else (path or f"/dev/video{number}", "v4l2")
            )
        else:
            target, own = self._reader(stack), _OF_BYTES
        container: InputContainer = av.open(
            target,
            "r",
            options=decoder_options(self._limits),
            container_options=own | {"analyzeduration": _PROBE_MICROSECONDS},
            metadata_errors="replace",
            **keywords,
        )
        self._is_hls = container.format.name == "hls"
        return stack.enter_context(container)

    def _reader(self, stack: ExitStack) -> object:
        # Without blocking, as a named pipe would until it has a writer.
        descriptor = os.dup(0) if self._name == "-" else os.open(self._name, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, descriptor)
        if os.isatty(descriptor):
            raise MediaError("Standard input is a terminal. Pipe a video into it.")
        self._is_pipe = not stat.S_ISREG(os.fstat(descriptor).st_mode)
        if self._is_pipe:
            self._may_be_mp4 = True
            return PipeReader(descriptor, self._timeout, self.stopped)
        file = stack.enter_context(open(descriptor, "rb", buffering=0, closefd=False))  # noqa: SIM115
        kind = format_of(head := os.pread(descriptor, HEAD_BYTES * 16, 0))
        # Unless it is in fragments, an MP4 file has its index at either end, and cannot be followed.
        self._may_be_mp4 = kind == "MP4/MOV" and b"mvex" not in head
        is_finished = kind == "GIF" or (self._may_be_mp4 and (b"moov" in head or b"mdat" in head))
        return file if is_finished else GrowingReader(file, self._timeout, self.stopped)

    def _pace_of(self, container: InputContainer) -> Pace:
        if self._camera:
            return Pace.LIVE
        if self._is_remote:
            has_end = container.duration or (
                container.format.name not in ("hls", "rtsp") and (container.size or 0) > 0
            )
            return Pace.WAITS if has_end else Pace.BURSTS if self._is_hls else Pace.LIVE
        if self._live is False or not self._is_pipe:
            return Pace.WAITS
        return Pace.LIVE if container.format.name in _UNTIMED else Pace.BURSTS

    def _shots(self, container: InputContainer, replays: Replays) -> Iterator[Shot]:
        stream, pictures = video_stream(container, self._limits, "rawvideo"), None
        for other in container.streams:  # or HLS would download every size
            other.discard = Discard.default if other is stream else Discard.all
        is_timed_here = container.format.name in _UNTIMED and self.pace == Pace.LIVE
        rate = None if is_timed_here else stream.average_rate or stream.guessed_rate
        self.rate, first, stamp = float(rate) if rate else None, None, 0.0
        for frame in self._frames(container, stream, replays):
            if self._is_hls and not replays.is_new(frame.pts):
                continue
            if pictures is None:
                pictures = Pictures(frame, stream, self._limits, self._background)
                for note in pictures.notes:
                    notice_once(f"{self._shown}: {note}.")
            if is_timed_here:
                stamp = time.monotonic()
            elif frame.pts is None or not stream.time_base:
                stamp += 1 / (self.rate or 25)
            else:
                first = frame.pts if first is None else first
                stamp = _unrounded(
                    float((frame.pts - first) * stream.time_base), float(stream.time_base), self.rate
                )
            yield Shot(stamp, partial(pictures.of, frame))

    def _frames(
        self, container: InputContainer, stream: av.VideoStream, replays: Replays
    ) -> Iterator[av.VideoFrame]:
        for packet in container.demux(stream):
            if self.stopped.is_set():
                return
            if self._is_hls and packet.size:
                replays.note(packet)
            if packet.is_corrupt:
                notice_once(f"{self._shown} has damaged frames, which are left out.")
            yield from decode_packet(stream, packet)
        yield from decode_packet(stream, None)


def _unrounded(seconds: float, tick: float, rate: float | None) -> float:
    """Containers round stamps to their tick, which a constant rate undoes, as for a whole file."""
    if not rate:
        return seconds
    exact = round(seconds * rate) / rate
    return exact if abs(exact - seconds) <= min(tick, 0.25 / rate) else seconds


def _without_secrets(name: str) -> str:
    """Cameras take passwords before the host, in the path and in the query."""
    if name == "-":
        return "standard input"
    if ":" not in name or _CAMERA.fullmatch(name) or os.path.exists(name):  # noqa: PTH110 - Path fails on long text
        return excerpt(name, 200)
    try:
        parts = urlsplit(name)
    except ValueError:
        return "the URL"
    # An unescaped / or # in a password would put a part of it in the host's place.
    is_clear = parts.hostname and name.count("@") == parts.netloc.count("@")
    return excerpt(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}") if is_clear else "the URL"
