"""Counter clips through pipes, growing files and mock cameras, and the command."""

import base64
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import islice

import pytest

from foveal import MediaError
from tests.live.cameras import camera, read_request, send_by_rtsp, send_file, send_jpegs
from tests.support.engines import greedy
from tests.support.media_fixtures import clip_bytes, counter_clip, counter_frame
from tests.support.processes import INTERRUPTED, finished, started
from tests.support.server import wait_until

SIX_SECONDS = [[0, 10], [20, 30], [40, 50]]
KINDS = {
    "ts": {"container": "mpegts"},
    "mkv": {"container": "matroska", "seekable": False},
    "mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}, "seekable": False},
}


@cache
def clip(kind="ts"):
    return counter_clip(60, keyframe_interval=10, **KINDS[kind])


@cache
def segment(index):
    """A server gives the same bytes each time, and the encoder does not."""
    numbers = range(20 * index, 20 * index + 20)
    return clip_bytes(map(counter_frame, numbers), times=[1 + n / 10 for n in numbers], container="mpegts")


def watching(llm, source, **options):
    return closing(llm.watch(source, "What?", greedy(1), **{"every": 2, "window": 2} | options))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_pipe", [False, True])
def test_answers_come_while_a_file_or_a_pipe_is_written(llm, seen, tmp_path, kind, is_pipe):
    path, data = tmp_path / "source", clip(kind)
    os.mkfifo(path) if is_pipe else path.touch()

    def write():
        with path.open("ab", buffering=0) as file:
            file.write(data[: (cut := len(data) * 9 // 10)])
            wait_until(lambda: seen)
            file.write(data[cut:])

    with ThreadPoolExecutor(1) as pool, watching(llm, path, timeout=1.5, live=False) as outputs:
        writing = pool.submit(write)
        ends = [output.end for output in outputs]
    writing.result()
    assert (seen, ends) == (SIX_SECONDS, [2, 4, 6])


def test_a_stream_that_changes_its_size_and_restarts_its_clock_goes_on(llm, seen, tmp_path):
    later = clip_bytes((counter_frame(n, 128, 96) for n in range(60, 100)), container="mpegts")
    (path := tmp_path / "joined.ts").write_bytes(clip() + later)
    with watching(llm, path, timeout=0.01) as outputs:
        assert [output.end for output in outputs] == [2, 4, 6, 8, 10]
    assert seen == [*SIX_SECONDS, [60, 70], [80, 90]]


@pytest.mark.parametrize("is_live", [False, True])
def test_hls(llm, seen, is_live):
    def handle(stream, _):
        name = read_request(stream).split()[1]
        count = 2 if is_live and not seen else 3
        entries = "".join(f"#EXTINF:0.2,\n{index}.ts\n" for index in range(count))
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}{'#EXT-X-ENDLIST' * (count == 3)}\n"
        send_file(stream, segment(int(name[1])) if name.endswith(".ts") else playlist.encode())

    with camera(handle) as address, watching(llm, f"http://{address}/list.m3u8", live=False) as outputs:
        assert len(list(outputs)) == 3
    assert seen == SIX_SECONDS


def test_a_playlist_that_is_opened_again_gives_no_frame_twice(llm, seen):
    fetched = []

    def handle(stream, _):
        fetched.append(name := read_request(stream).split()[1])
        count = 3 if fetched.count("/1.ts") > 1 else 2  # it has moved on by the third time that it is opened
        entries = "".join(f"#EXTINF:0.01,\n{index}.ts\n" for index in range(count))
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}{'#EXT-X-ENDLIST' * (count == 3)}\n"
        if name.endswith(".ts"):
            send_file(stream, segment(int(name[1])))
        elif fetched[-2:-1] == ["/1.ts"]:
            stream.write(b"HTTP/1.1 503 No\r\n\r\n")
        else:
            send_file(stream, playlist.encode())

    options = {"live": False, "timeout": 0.3, "fps": 5}
    with camera(handle) as address, watching(llm, f"http://{address}/list.m3u8", **options) as outputs:
        assert sum(output.gap for output in outputs) > 0
    numbers = [number for window in seen for number in window]
    assert numbers == list(range(0, 60, 2))


def test_frames_without_times_are_timed_by_their_rate_if_they_are_not_live(llm, seen):
    reading, writing = os.pipe()
    os.write(writing, counter_clip(60, container="h264", fps=25))
    os.close(writing)
    with watching(llm, f"/dev/fd/{reading}", live=False) as outputs:
        list(outputs)
    os.close(reading)
    with watching(llm, list(map(counter_frame, range(4)))) as outputs:
        list(outputs)
    assert seen == [[0, 25], [50], [0, 1], [2, 3]]


def test_a_playlist_cannot_name_a_local_file(llm, tmp_path):
    (tmp_path / "own.ts").write_bytes(clip())
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nfile://{tmp_path}/own.ts\n#EXT-X-ENDLIST\n"
    with (
        camera(lambda stream, _: read_request(stream) and send_file(stream, playlist.encode())) as address,
        watching(llm, f"http://{address}/list.m3u8") as outputs,
        pytest.raises(MediaError, match="Cannot read"),
    ):
        next(outputs)


def test_rtsp_is_reconnected_after_a_drop(llm, seen, caplog):
    with (
        camera(lambda stream, _: send_by_rtsp(stream, clip())) as address,
        watching(llm, f"rtsp://me:secret@{address}/door", live=False) as outputs,
    ):
        gaps = [output.gap > 0 for output in islice(outputs, 4)]
    assert (seen[:3], seen[3][0], gaps) == (SIX_SECONDS, 0, [False, False, False, True])
    assert (f"rtsp://{address} was lost" in caplog.text, "secret" in caplog.text) == (True, False)


def test_mjpeg_is_reconnected_after_a_stall(llm, seen, caplog):
    requests, done = [], threading.Event()

    def handle(stream, _):
        if base64.b64encode(b"me:secret").decode() not in (request := read_request(stream)):
            stream.write(b'HTTP/1.1 401 No\r\nWWW-Authenticate: Basic realm="a"\r\nConnection: close\r\n\r\n')
            return
        requests.append(request)
        send_jpegs(stream, range(1000 * len(requests), 1000 * len(requests) + 60), 0.01)
        done.wait(30)

    options = {"every": 0.2, "window": 0.2, "fps": 10, "timeout": 1}
    with (
        camera(handle) as address,
        watching(llm, f"http://me:secret@{address}/a?key=secret", **options) as outputs,
    ):
        first_after = next(output for output in outputs if output.gap)
        done.set()
    assert first_after.gap >= 1
    assert ({n // 1000 for numbers in seen[:-1] for n in numbers}, {n // 1000 for n in seen[-1]}) == (
        {1},
        {2},
    )
    assert ("it was silent for 1 s" in caplog.text, "is back" in caplog.text) == (True, True)
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("http://me:secret@{}/secret?secret", "Cannot read http://127.0.0.1:.*404"),
        ("ftp://me:secret@{}/", "begins with http"),
        ("rtsp:/me:secret@{}/", "Cannot read the URL"),
        ("absent.ts", "Cannot read absent.ts: No such file"),
        ("camera:63", "Cannot read camera:63: No such file"),
        (__file__, "Invalid data"),
    ],
)
def test_a_source_that_never_begins_is_an_error_without_its_secrets(llm, source, cause):
    with (
        camera(
            lambda stream, _: read_request(stream) and stream.write(b"HTTP/1.1 404 No\r\n\r\n")
        ) as address,
        watching(llm, source.format(address), timeout=0.5) as outputs,
        pytest.raises(MediaError, match=cause) as caught,
    ):
        next(outputs)
    assert ("secret" in str(caught.value), caught.value.__context__) == (False, None)


def read_from(path):
    os.dup2(os.open(path, os.O_RDONLY), 0)


def test_the_command_writes_json_that_follows_a_schema(tiny_smolvlm, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(counter_clip(40))
    flags = "--json", "--schema", '{"type": "boolean"}', "--window", 3
    status, out, lines = finished("watch", path, "What?", "-m", tiny_smolvlm, *flags)
    records = list(map(json.loads, out.splitlines()))
    assert [type(json.loads(record.pop("text"))) for record in records] == [bool, bool]
    assert (status, lines, records[1]) == (
        0,
        [],
        {"start": 1, "end": 4, "frame_times": [1, 2, 3], "num_encoded_units": 2},
    )


def test_the_command_takes_its_source_from_a_variable_and_marks_cut_answers(tiny_smolvlm):
    def handle(stream, _):
        if base64.b64encode(b"me:secret").decode() in read_request(stream):
            send_file(stream, clip("mkv"))
        else:
            stream.write(b'HTTP/1.1 401 No\r\nWWW-Authenticate: Basic realm="a"\r\nConnection: close\r\n\r\n')

    flags = "What?", "-m", tiny_smolvlm, "--max-tokens", 2, "--every", 6
    with camera(handle) as address:
        url = f"http://me:secret@{address}/door"
        status, out, lines = finished("watch", *flags, "--json", environment={"FOVEAL_WATCH_SOURCE": url})
        assert (status, json.loads(out)["is_cut"], "process list" in str(lines)) == (0, True, False)
        status, out, lines = finished("watch", url, *flags)
    assert (status, out.endswith(" (cut off)\n"), "secret" in str(lines)) == (0, True, False)
    assert "process list. Put it in FOVEAL_WATCH_SOURCE" in lines[0]
    assert finished("watch", "What?")[0] == 2


def test_ctrl_c_ends_the_command_while_it_waits_for_its_input(tiny_smolvlm, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    arguments = "watch", "-", "What?", "-m", tiny_smolvlm, "--max-tokens", 2, "--no-live"
    with started(*arguments, first=partial(read_from, path)) as command, path.open("wb", buffering=0) as pipe:
        pipe.write(clip())
        wait_until(lambda: command.out.count("\n") == 2)
        command.send(signal.SIGINT)
        assert (command.wait(), command.lines[-1]) == (INTERRUPTED, "foveal: interrupted.")
        assert [line[:19] for line in command.out.splitlines()] == [
            "0:00:00.0-0:00:02.0",
            "0:00:00.0-0:00:04.0",
        ]
