"""Sources that break, change or keep to no standard, on mock servers. No model is needed."""

import io
import os
import re
import sys
import threading
from contextlib import closing, suppress
from errno import EAGAIN, EIO
from functools import cache
from itertools import count, islice

import av
import numpy as np
import pytest

from foveal import MediaError
from foveal.live.source import Dropped, Pace, Shot
from foveal.live.streams import Stream
from foveal.live.windows import Schedule, windows_of
from foveal.media.limits import MediaLimits
from foveal.media.pixels import WHITE
from tests.live.cameras import camera, read_request, send_file
from tests.support.media_fixtures import (
    clip_bytes,
    counter_clip,
    counter_frame,
    image_bytes,
    read_counter,
    with_frames_overwritten,
)

FRAGMENTED = {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}, "seekable": False}
ENDLESS = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


def stream_of(source, timeout=0.01, fps=1):
    return Stream(str(source), timeout, fps, MediaLimits(), WHITE, None)


def numbers(events):
    return (read_counter(event.pixels()) for event in events if isinstance(event, Shot))


def until_failure(stream, cause):
    """The numbers in the windows that are answered before it."""
    seen = []
    with pytest.raises(MediaError, match=cause):  # noqa: PT012
        for window in windows_of(stream.events(), Schedule(every=100, length=100, fps=1, least_change=None)):
            seen += [read_counter(frame.pixels) for frame in window.frames]
    return seen


def saved(folder, data):
    (path := folder / "source").write_bytes(data)
    return path


@cache
def minute(kind):
    options = FRAGMENTED if kind == "fragmented" else {"container": kind}
    return counter_clip(600, keyframe_interval=20, **options)


@cache
def segment(index):
    frames = range(20 * index, 20 * index + 20)
    return clip_bytes(map(counter_frame, frames), times=[1 + n / 10 for n in frames], container="mpegts")


def playlist(*names, seconds=2):
    entries = "".join(f"#EXTINF:{seconds},\n{name}\n" for name in names)
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:{seconds}\n{entries}#EXT-X-ENDLIST\n".encode()


def serving(files):
    def handle(stream, _):
        data = files.get(read_request(stream).split()[1][1:])
        send_file(stream, data) if data else stream.write(b"HTTP/1.1 503 No\r\n\r\n")

    return camera(handle)


def test_a_transport_stream_goes_on_past_a_hole(tmp_path):
    whole = minute("mpegts")
    path = saved(tmp_path, whole[: len(whole) * 47 // 100] + bytes(200_000) + whole[len(whole) * 53 // 100 :])
    shots = [(round(shot.stamp * 10), read_counter(shot.pixels())) for shot in stream_of(path).events()]
    assert (shots[-1], len(shots) >= 540) == ((599, 599), True)
    assert all(tenths == number for tenths, number in shots)


@pytest.mark.parametrize("way", ["file", "pipe", "http"])
@pytest.mark.parametrize("offset", [0, 44])
def test_a_bad_fragment_is_a_failure_once_the_frames_before_it_are_answered(tmp_path, way, offset):
    whole = minute("fragmented")
    start = [found.start() - 4 for found in re.finditer(b"moof", whole)][5] + offset
    data = whole[:start] + b"\xff" * 8 + whole[start + 8 :]
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with serving({"a": data}) as address:
        source = {"file": saved(tmp_path, data), "pipe": f"/dev/fd/{reading}", "http": f"http://{address}/a"}
        assert until_failure(stream_of(source[way], timeout=1), "to its end") == list(range(0, 100, 10))
    os.close(reading)


@pytest.mark.parametrize("kind", ["mpegts", "fragmented"])
def test_a_recording_that_states_no_length_may_end_at_any_byte(tmp_path, kind):
    whole = counter_clip(
        30, keyframe_interval=10, **FRAGMENTED if kind == "fragmented" else {"container": kind}
    )
    for cut in range(len(whole) * 3 // 4, len(whole), len(whole) // 60):
        assert next(iter([*numbers(stream_of(saved(tmp_path, whole[:cut]), timeout=0.001).events())])) == 0


def test_a_file_that_is_shorter_than_it_states_is_a_failure(tmp_path):
    path = saved(tmp_path, (whole := minute("matroska"))[: len(whole) // 2])
    assert len(until_failure(stream_of(path), r"only 2\d.\d of its 60.0 s could be read")) > 20


def test_a_recording_whose_end_cannot_be_read_is_a_failure(tmp_path):
    path = saved(tmp_path, (whole := minute("mpegts"))[: len(whole) // 2] + b"\x01" * 50_000)
    assert len(until_failure(stream_of(path), r"damaged after [23]\d.\d s")) > 20


def test_a_file_whose_frames_stop_decoding_is_a_failure(tmp_path):
    path = saved(tmp_path, with_frames_overwritten(counter_clip(90), range(30, 90)))
    assert until_failure(stream_of(path), "its last 60 frames cannot be decoded") == [0, 10, 20]


@pytest.mark.parametrize(("served", "expected"), [("01", [0, 10, 20, 30]), ("02", [0, 10, 40, 50])])
def test_a_playlist_whose_segments_fail_goes_on_or_is_a_failure(served, expected):
    files = {f"{index}.ts": segment(int(index)) for index in served}
    with serving(files | {"a.m3u8": playlist("0.ts", "1.ts", "2.ts")}) as address:
        stream = stream_of(f"http://{address}/a.m3u8", timeout=5)
        if "2" in served:
            (window,) = windows_of(stream.events(), Schedule(6, 6, 1, None))
            assert ([read_counter(frame.pixels) for frame in window.frames], window.gap) == (expected, 2.1)
        else:
            assert until_failure(stream, "only 4.0 of its 6.0 s could be read") == expected


def test_a_playlist_may_restart_its_clock_and_name_its_segments_as_it_likes():
    later = clip_bytes(map(counter_frame, range(20, 40)), container="mpegts")
    with serving({"first": segment(0), "b.jpg": later, "a.m3u8": playlist("first", "b.jpg")}) as address:
        assert list(numbers(stream_of(f"http://{address}/a.m3u8", timeout=5).events())) == list(range(40))


def sound(codec):
    with av.open(file := io.BytesIO(), "w", codec) as output:
        stream = output.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 96_000), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 48_000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("other", ["vtt", "ac3", "eac3", "mp3"])
def test_a_master_playlist_may_have_subtitles_and_any_sound(other):
    kind = "SUBTITLES" if other == "vtt" else "AUDIO"
    master = (
        f'#EXTM3U\n#EXT-X-MEDIA:TYPE={kind},GROUP-ID="g",NAME="en",DEFAULT=YES,URI="other.m3u8"\n'
        f'#EXT-X-STREAM-INF:BANDWIDTH=9000,{kind}="g"\nvideo.m3u8\n'
    )
    files = {
        "a.m3u8": master.encode(),
        "video.m3u8": playlist("0.ts"),
        "other.m3u8": playlist(f"0.{other}"),
        "0.ts": segment(0),
        f"0.{other}": b"WEBVTT\n\n00:00.000 --> 00:01.000\nHi\n" if other == "vtt" else sound(other),
    }
    with serving(files) as address:
        assert list(numbers(stream_of(f"http://{address}/a.m3u8", timeout=5).events())) == list(range(20))


def test_a_stream_whose_frames_stop_decoding_is_reconnected(caplog):
    def handle(stream, number):
        read_request(stream)
        stream.write(b"HTTP/1.1 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n")
        for index in range(3000):
            jpeg = image_bytes(counter_frame(number), "JPEG") if index < 30 else bytes(500)
            stream.write(
                b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
            )
            threading.Event().wait(0.01 * (index >= 30))

    with camera(handle) as address, closing(stream_of(f"http://{address}/", timeout=0.5).events()) as events:
        assert list(islice(numbers(events), 31)) == [0] * 30 + [1]
    assert "was lost (it gave no frame that can be decoded for 0.5 s)" in caplog.text


@pytest.mark.parametrize("way", ["shorter", "longer", "renamed"])
def test_a_file_that_its_recorder_writes_anew_is_followed(tmp_path, way):
    path, length = saved(tmp_path, counter_clip(60, container="mpegts")), 20 if way == "shorter" else 90
    later = clip_bytes(map(counter_frame, range(1000, 1000 + length)), container="mpegts")

    def events():
        for index, event in enumerate(stream_of(path, timeout=1).events()):
            if index == 30:
                (new := tmp_path / "new" if way == "renamed" else path).write_bytes(later)
                new.rename(path)
            yield event

    (window,) = windows_of(events(), Schedule(every=100, length=100, fps=1000, least_change=None))
    seen = [read_counter(frame.pixels) for frame in window.frames]
    assert (seen[:31], seen[-length:]) == (list(range(31)), list(range(1000, 1000 + length)))
    assert (seen == sorted(seen), window.gap > 0) == (True, True)


def test_a_stream_s_frames_keep_their_own_shape(tmp_path):
    later = clip_bytes([counter_frame(1, 32, 96)] * 3, container="mpegts")
    shapes = [shot.pixels().shape for shot in stream_of(saved(tmp_path, segment(0) + later)).events()]
    assert shapes == [(48, 64, 3)] * 20 + [(96, 32, 3)] * 3


@pytest.mark.parametrize(
    ("name", "format", "has_length"),
    [("snap.jpg", "JPEG", True), ("cgi?file=a.jpg", "JPEG", True), ("a", "JPEG", False), ("a", "PNG", True)],
)
def test_a_snapshot_is_polled(name, format, has_length, caplog):
    def handle(stream, number):
        read_request(stream)
        picture = image_bytes(counter_frame(number), format)
        send_file(stream, picture) if has_length else stream.write(ENDLESS + picture)

    with camera(handle) as address:
        stream = stream_of(f"http://{address}/{name}", timeout=5, fps=20)
        with closing(stream.events()) as events:
            ticks, seen = zip(
                *((s.stamp * 20, read_counter(s.pixels())) for s in islice(events, 4)), strict=True
            )
    assert (np.diff(seen).tolist(), stream.pace, caplog.text) == ([1, 1, 1], Pace.LIVE, "")
    assert list(ticks) == pytest.approx(sorted(set(map(round, ticks))))


def test_a_file_of_several_jpegs_is_no_snapshot():
    with serving({"a": b"".join(image_bytes(counter_frame(n), "JPEG") for n in range(5))}) as address:
        assert list(numbers(stream_of(f"http://{address}/a", timeout=5).events())) == list(range(5))


def test_mjpeg_may_have_its_boundary_after_each_frame():
    def handle(stream, _):
        read_request(stream)
        stream.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=123\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )
        for number in range(500):
            jpeg = image_bytes(counter_frame(number), "JPEG")
            for chunk in (
                b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg),
                jpeg,
                b"\r\n--123\r\n",
            ):
                stream.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            threading.Event().wait(0.02)

    with camera(handle) as address:
        stream = stream_of(f"http://{address}/stream", timeout=5)
        with closing(stream.events()) as events:
            assert (list(islice(numbers(events), 5)), stream.pace) == (list(range(5)), Pace.LIVE)


class MacCamera:
    """A stand-in for FFmpeg's AVFoundation input, which has no frame at every other read."""

    def __init__(self, container):
        self._container, self._packets, self._reads = container, container.demux(), count()

    def __getattr__(self, name):
        return getattr(self._container, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._container.close()

    def demux(self):
        with suppress(StopIteration):
            while next(self._reads) % 2:
                yield next(self._packets)
            raise av.error.BlockingIOError(EAGAIN, "Resource temporarily unavailable")


@pytest.mark.parametrize("rate", ["30", "15"])
def test_a_stand_in_for_a_mac_s_camera_is_read_at_a_rate_that_it_has(monkeypatch, rate):
    clip, open_file = counter_clip(20, container="nut", codec="rawvideo"), av.open

    def open_camera(target, mode, *, format, container_options, **options):
        if (target, format, container_options.get("framerate")) != ("0", "avfoundation", rate):
            raise av.error.OSError(EIO, "Input/output error")
        return MacCamera(open_file(io.BytesIO(clip)))

    with monkeypatch.context() as patch, closing(stream_of("camera:0", timeout=5).events()) as events:
        patch.setattr(av, "open", open_camera)
        patch.setattr(sys, "platform", "darwin")
        given = list(islice(events, 21))
    assert (list(numbers(given)), type(given[-1])) == (list(range(20)), Dropped)
