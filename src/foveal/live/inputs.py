"""Opens files, pipes, network streams and cameras with FFmpeg. Only a program's own user may name one."""

import os
import re
import stat
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

import av
import certifi
from av.container import InputContainer

from foveal.errors import MediaError
from foveal.live.readers import GrowingReader, PipeReader, Reader
from foveal.live.source import Pace
from foveal.media.errors import excerpt
from foveal.media.ffmpeg import DEMUXER_OPTIONS, decoder_options
from foveal.media.formats import HEAD_BYTES, format_of
from foveal.media.limits import MediaLimits

PICTURES = ("mjpeg", "jpeg_pipe", "png_pipe", "webp_pipe")  # formats that may hold just one
UNTIMED = ("mpjpeg", *PICTURES, "h264", "hevc")  # whose frames are timed as they arrive

_URL = re.compile(r"(https?|rtsps?)://", re.IGNORECASE)
_CAMERA = re.compile(r"camera:(\d+)|(/dev/video\d+|/dev/v4l/.+)")
_FORMATS = ("mov", "matroska", "mpegts", "flv", "avi", "nut", "gif", "yuv4mpegpipe", *UNTIMED)
_BESIDE_VIDEO = ("aac", "ac3", "eac3", "mp3", "webvtt")  # FFmpeg opens all of a playlist's renditions
_OF_BYTES = {"protocol_whitelist": "none", "format_whitelist": ",".join(_FORMATS)}
_OF_NETWORKS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,crypto",  # so that no playlist names a file
    "format_whitelist": ",".join((*_FORMATS, *_BESIDE_VIDEO, "hls", "rtsp", "data")),
    "extension_picky": "0",  # Servers name segments as they please, and the two lists above hold for all.
    "http_persistent": "0",  # With it, FFmpeg 9.1 aborts the process when a playlist's last segment fails.
    "seg_max_retry": "2",
    "rtsp_flags": "prefer_tcp",
    "tls_verify": "1",
}
_JPEG_AFTER_TEXT = re.compile(rb"[\t\r\n -~]*\xff\xd8\xff")
_OF_MP4 = ". MP4 that is piped, or still being written, must be fragmented"
_PROBE_MICROSECONDS = "1000000"
_HLS_PATIENCE = 3  # times the timeout, as a playlist is silent for a whole segment
_MAC_RATES = ("30", "ntsc", "25", "24", "60", "50", "20", "15", "10", "7.5", "5")


def input_for(name: str, timeout: float, limits: MediaLimits, stopped: threading.Event) -> "Input":
    if "://" in name and not _URL.match(name):
        raise MediaError(
            f"Cannot read {without_secrets(name)}: a stream's URL begins with http, https, rtsp or rtsps."
        )
    kind = Remote if _URL.match(name) else Camera if _CAMERA.fullmatch(name) else Local
    return kind(name, timeout, limits, stopped)


class Input(ABC):
    reader: Reader | None = None  # of the latest container, unless FFmpeg reads for itself
    advice = ""  # for data that FFmpeg refuses

    def __init__(self, name: str, timeout: float, limits: MediaLimits, stopped: threading.Event) -> None:
        self._name, self._timeout, self._limits, self._stopped = name, timeout, limits, stopped

    @property
    def patience(self) -> float:
        """The seconds for which it may give nothing."""
        return self._timeout

    @abstractmethod
    def open(self, stack: ExitStack) -> InputContainer: ...

    @abstractmethod
    def pace_of(self, container: InputContainer) -> Pace: ...

    def _container(self, target: Any, options: dict[str, str], **keywords: Any) -> InputContainer:
        container: InputContainer = av.open(
            target,
            "r",
            options=decoder_options(self._limits),
            container_options=DEMUXER_OPTIONS | options | {"analyzeduration": _PROBE_MICROSECONDS},
            **keywords,
        )
        return container


class Remote(Input):
    _format: str | None = None  # once it is known

    @property
    def patience(self) -> float:
        return self._timeout * (_HLS_PATIENCE if self._format == "hls" or ".m3u8" in self._name else 1)

    def open(self, stack: ExitStack) -> InputContainer:
        try:
            container = self._connect("mjpeg" if self._format == "mjpeg" else None)
        except (av.InvalidDataError, av.error.ArgumentError):
            if not self._has_jpegs():
                raise
            container = self._connect("mjpeg")
        self._format = container.format.name
        return stack.enter_context(container)

    def pace_of(self, container: InputContainer) -> Pace:
        has_end = container.duration or (self._format not in ("hls", "rtsp") and (container.size or 0) > 0)
        return Pace.WAITS if has_end else Pace.BURSTS if self._format == "hls" else Pace.LIVE

    def _connect(self, format_name: str | None) -> InputContainer:
        options = _OF_NETWORKS | {"ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where()}
        if format_name:  # There is nothing to find out, and frames that wait would get the wrong times.
            options["probesize"] = "32"
        return self._container(self._name, options, format=format_name, timeout=self.patience)

    def _has_jpegs(self) -> bool:
        """Small cameras put their boundaries where FFmpeg wants none. Its raw parser passes over them."""
        if not self._name.lower().startswith("http"):
            return False
        head = b""
        with suppress(av.FFmpegError), self._connect("data") as container:
            for packet in container.demux():
                if len(head := head + bytes(packet)) >= 512:
                    break
        return bool(_JPEG_AFTER_TEXT.match(head))


class Camera(Input):
    def open(self, stack: ExitStack) -> InputContainer:
        number = self._name.removeprefix("camera:")
        if sys.platform != "darwin":
            path = f"/dev/video{number}" if number.isdigit() else self._name
            return stack.enter_context(self._container(path, {}, format="v4l2"))
        # AVFoundation wants the very rate of one of the camera's modes, and tells them only to the log.
        for rate in _MAC_RATES[:-1]:
            with suppress(av.FFmpegError):
                return stack.enter_context(self._on_mac(number, rate))
        return stack.enter_context(self._on_mac(number, _MAC_RATES[-1]))

    def pace_of(self, container: InputContainer) -> Pace:
        return Pace.LIVE

    def _on_mac(self, number: str, rate: str) -> InputContainer:
        return self._container(number, {"framerate": rate}, format="avfoundation")


class Local(Input):
    def open(self, stack: ExitStack) -> InputContainer:
        path = None if self._name == "-" else self._name
        # Without blocking, as a named pipe would until it has a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if path is not None else os.dup(0)
        stack.callback(os.close, descriptor)
        if os.isatty(descriptor):
            raise MediaError("Standard input is a terminal. Pipe a video into it.")
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            self.reader, self.advice = PipeReader(descriptor, self._timeout, self._stopped), _OF_MP4
            return stack.enter_context(self._container(self.reader, _OF_BYTES))
        kind = format_of(head := os.pread(descriptor, HEAD_BYTES * 16, 0))
        # Unless it is in fragments, an MP4 file has its index at either end, and cannot be followed.
        self.advice = _OF_MP4 * (kind == "MP4/MOV" and b"mvex" not in head)
        is_finished = kind == "GIF" or (self.advice and (b"moov" in head or b"mdat" in head))
        self.reader = None if is_finished else GrowingReader(descriptor, self._timeout, self._stopped, path)
        target = self.reader or stack.enter_context(open(descriptor, "rb", buffering=0, closefd=False))  # noqa: SIM115
        return stack.enter_context(self._container(target, _OF_BYTES))

    def pace_of(self, container: InputContainer) -> Pace:
        if not isinstance(self.reader, PipeReader):
            return Pace.WAITS
        return Pace.LIVE if container.format.name in UNTIMED else Pace.BURSTS


def without_secrets(name: str) -> str:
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
