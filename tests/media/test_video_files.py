import base64
import io
import itertools
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.errors import MediaError
from foveal.media import limits
from foveal.media.ffmpeg import open_container
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from foveal.media.video import chosen, open_video
from foveal.media.video.track import Track
from tests.media.clips import ACCESS, KINDS, clip_of, numbers, remuxed
from tests.support.decoders import in_this_process
from tests.support.media_fixtures import (
    card,
    card_clip,
    clip_bytes,
    corners,
    counter_clip,
    counter_frame,
    image_bytes,
    noise,
    read_counter,
    with_frames_overwritten,
)
from tests.support.shared import shared_file


@pytest.mark.parametrize("kind", KINDS)
@in_this_process()
def test_every_codec_and_container_gives_the_chosen_frames_in_one_pass(kind, monkeypatch):
    monkeypatch.setattr(chosen, "every_frame", lambda *arguments: pytest.fail("the fast way failed"))
    video = open_video(clip_of(kind), ACCESS)
    assert (video.frame_count, video.source_frame_count, video.fps, video.duration) == (100, 100, 10, 10)
    assert (video.is_encoded, video.notes) == (True, ())
    assert video.times.tolist() == [index / 10 for index in range(100)]
    for indices in ([0, 1, 1, 14, 29, 30, 59, 61, 99, 99], [58, 89], [97]):
        assert numbers(video, indices) == indices


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["h264", "mkv", "hevc 10-bit"]), st.lists(st.integers(0, 99), max_size=8).map(sorted))
def test_any_choice_equals_plain_decoding(kind, indices):
    with av.open(io.BytesIO(clip_of(kind))) as container:
        frames = list(container.decode(video=0))
    for index, pixels in zip(indices, open_video(clip_of(kind), ACCESS).decode(indices), strict=True):
        assert np.array_equal(pixels, frames[index].to_ndarray(format="rgb24"))


@pytest.mark.parametrize("kind", ["h264", "mkv"])
def test_a_clip_whose_tags_are_not_utf8_is_read(kind):
    data = clip_of(kind)
    assert b"Lavf" in data  # The muxer's name is a tag.
    assert numbers(open_video(data.replace(b"Lavf", "Café".encode("latin-1")), ACCESS), [7]) == [7]


def test_a_program_can_fork_beside_a_thread_that_has_read_video():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(numbers, open_video(clip_of("h264"), ACCESS), [3]).result() == [3]
        child = multiprocessing.get_context("fork").Process()
        child.start()
        child.join(30)
        child.kill()
    assert child.exitcode == 0


@in_this_process()
def test_a_late_frame_is_reached_by_seeking(monkeypatch):
    decoded, decode = [], Track.decode
    monkeypatch.setattr(Track, "decode", lambda *a: decoded.append(1) or decode(*a))
    assert numbers(open_video(clip_of("h264"), ACCESS), [92]) == [92]
    assert 0 < len(decoded) <= 11


def test_a_misleading_keyframe_index_costs_only_time():
    video = open_video(clip_of("h264"), ACCESS)
    video._index = replace(video._index, keyframes=video._index.stamps[[0, 20, 50]])
    assert numbers(video, [0, 25, 25, 55]) == [0, 25, 25, 55]


def test_the_index_may_come_before_or_after_a_megabyte_of_frames(tmp_path):
    frames = [noise(320, 240, seed=number) for number in range(32)]
    for number, frame in enumerate(frames):
        frame[:48, :64] = counter_frame(number)
    index_last = clip_bytes(frames)
    index_first = remuxed(index_last, tmp_path / "clip.mp4", movflags="faststart")
    assert index_first.index(b"moov") < 2**20 < index_last.rindex(b"moov")
    for source in (index_last, index_first, tmp_path / "clip.mp4", base64.b64encode(index_last).decode()):
        assert [read_counter(f[:48, :64]) for f in open_video(source, ACCESS).decode([0, 31])] == [0, 31]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_the_display_matrix_is_applied(rotation, mirrored):
    (stored,) = open_video(card_clip(), ACCESS).decode([1])
    expected = np.rot90(stored, rotation // 90)[:, :: -1 if mirrored else 1]
    video = open_video(card_clip(rotation=rotation, mirrored=mirrored), ACCESS)
    assert (video.height, video.width, 3) == expected.shape
    assert np.array_equal(next(video.decode([1])), expected)


def test_non_square_pixels_are_stretched():
    video = open_video(counter_clip(3, pixel_aspect=Fraction(3, 2)), ACCESS)
    assert (video.width, next(video.decode([2])).shape, numbers(video)) == (96, (48, 96, 3), [0, 1, 2])


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_rate_is_timed_from_the_first_shown_frame(container, start):
    times = [index / 30 for index in range(30)] + list(range(1, 10))
    video = open_video(counter_clip(39, times=[start + t for t in times], container=container), ACCESS)
    assert video.times == pytest.approx(times, abs=1e-3)
    assert video.fps == pytest.approx(39 / video.duration)
    assert 9 < video.duration <= 10
    assert numbers(video, video.frames_at([-1, 0.5, 1, 4.9, 60])) == [0, 15, 30, 33, 38]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("fps", [30, Fraction(30000, 1001), 24])
def test_a_constant_rate_gives_exact_times(fps, container):
    video = open_video(counter_clip(50, fps=fps, container=container), ACCESS)
    assert (video.fps, video.duration) == (float(fps), 50 / float(fps))
    assert video.times.tolist() == [index / float(fps) for index in range(50)]
    assert video.frames_at(list(itertools.accumulate([1 / float(fps)] * 49))) == list(range(1, 50))


def test_frames_trimmed_by_an_edit_list_are_neither_shown_nor_lost(tmp_path):
    video = open_video(remuxed(clip_of("h264"), tmp_path / "clip.mp4", shift=-4.5), ACCESS)
    assert (video.notes, video.times[0], numbers(video)) == ((), 0, list(range(45, 100)))


def test_frames_before_the_first_keyframe_are_left_out(tmp_path):
    video = open_video(remuxed(clip_of("h264"), tmp_path / "clip.mp4", skip=25), ACCESS)
    assert (video.times[0], numbers(video)) == (0, list(range(30, 100)))
    assert "are left out" in video.notes[0]


@pytest.mark.parametrize("count", [1, 3, 9])
def test_short_clips_repeat_frames_as_separate_arrays(count):
    first, second = open_video(counter_clip(count), ACCESS).decode([count - 1] * 2)
    first[:] = 255
    assert (read_counter(second), second.flags.c_contiguous) == (count - 1, True)


def test_a_gifs_delays_and_transparency_are_honoured():
    frames = [card().convert("RGBA").rotate(angle) for angle in (90, 270, 90)]
    data = image_bytes(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=[100, 500, 200])
    video = open_video(data, ACCESS, background=(1, 2, 3))
    assert (video.times.tolist(), video.duration) == ([0, 0.1, 0.6], 0.8)
    assert [frame[0, 0].tolist() for frame in video.decode([0, 2])] == [[1, 2, 3]] * 2
    assert video.digest() != open_video(data, ACCESS).digest()


def test_frames_of_another_shape_are_not_stretched():
    white = np.full((64, 32, 3), 255, np.uint8)
    later = clip_bytes([white] * 3, times=[11, 11.1, 11.2], container="mpegts")
    video = open_video(clip_of("ts") + later, ACCESS)
    (last,) = video.decode([video.frame_count - 1])
    assert (last.shape, np.flatnonzero(last[24, :, 0] > 127).tolist()) == ((48, 64, 3), list(range(20, 44)))


def test_the_transparency_of_webm_is_applied():
    pixels = np.dstack([np.asarray(card()), np.full((64, 96), 255, np.uint8)])
    pixels[:32, :, 3] = 0
    clip = clip_bytes([pixels] * 40, codec="libvpx-vp9", container="webm", pixel_format="yuva420p")
    for frame in open_video(clip, ACCESS, background=(30, 200, 30)).decode([0, 35]):
        assert corners(frame) == ("green", "green", "blue", "yellow")


def audio_only_mp4():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (audio_only_mp4, "no video stream"),
        (lambda: counter_clip(2, codec="ffv1", container="matroska"), "codec is ffv1"),
        (lambda: counter_clip(2, codec="mpeg4", container="avi"), "AVI"),
        (lambda: b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n", "HLS playlist"),
        (lambda: image_bytes(PIL.Image.new("L", (8, 8))), "PNG"),
        (lambda: clip_of("h264")[:2000], "cannot read the MP4/MOV video"),
        (lambda: with_frames_overwritten(counter_clip(3), range(3)), "no frame"),
    ],
)
def test_what_is_not_a_readable_video_is_refused_by_name(make, cause):
    with pytest.raises(MediaError, match=cause):
        open_video(make(), ACCESS)


@pytest.mark.parametrize(
    ("limit", "enough"), [("max_pixels", 64 * 48), ("max_frames", 9), ("max_frames_walked", 100)]
)
def test_limits_are_exact(limit, enough):
    def nine_frames(value):
        return numbers(
            open_video(clip_of("h264"), MediaAccess(limits=MediaLimits(**{limit: value}))), range(9)
        )

    assert nine_frames(enough) == list(range(9))
    with pytest.raises(MediaError, match=rf"\({limit}\)"):
        nine_frames(enough - 1)


def test_the_time_limit_counts_the_decoder_and_not_its_consumer(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: clock.now))
    video = open_video(clip_of("h264"), ACCESS)
    for _ in video.decode([0, 50, 99]):
        clock.now += 10**6

    monkeypatch.setattr(limits.time, "monotonic", itertools.count(step=100).__next__)
    with pytest.raises(MediaError, match="decode_seconds"):
        numbers(video)
    with pytest.raises(MediaError, match="decode_seconds"):
        open_video(clip_of("h264"), ACCESS)


def test_yielded_frames_are_not_kept():
    seen = []
    for frame in open_video(clip_of("h264"), ACCESS).decode(range(0, 100, 7)):
        seen.append(weakref.ref(frame))
        assert sum(reference() is not None for reference in seen) == 1


@pytest.mark.parametrize("indices", [[2, 1], [-1], [100]])
def test_bad_indices_are_a_programming_error(indices):
    with pytest.raises(ValueError, match="must ascend"):
        open_video(clip_of("h264"), ACCESS).decode(indices)


@pytest.mark.parametrize("name", ["bottle-detection.mp4", "screen-command-palette.webm"])
def test_sample_videos_equal_plain_decoding(name):
    path, indices = shared_file(f"media/videos/{name}"), [0, 7, 130, 301]
    with av.open(path) as container:
        frames = enumerate(itertools.islice(container.decode(video=0), 302))
        expected = [(f.time, f.to_ndarray(format="rgb24")) for index, f in frames if index in indices]
    video = open_video(path, ACCESS)
    assert video.times[indices] == pytest.approx([time - expected[0][0] for time, _ in expected])
    assert np.array_equal(list(video.decode(indices)), [pixels for _, pixels in expected])


@pytest.mark.parametrize(
    ("demuxer", "text"),
    [
        ("concat", "ffconcat version 1.0\nfile other.ts\n"),
        ("hls", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
    ids=["concat", "hls"],
)
def test_ffmpeg_opens_no_file_that_its_input_names(tmp_path, monkeypatch, demuxer, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(counter_clip(3, container="mpegts"))
    (tmp_path / "list").write_text(text)
    with (tmp_path / "list").open("rb") as file:
        with av.open(file, format=demuxer) as unguarded:
            assert len(list(unguarded.decode(video=0))) == 3
        with pytest.raises((MediaError, av.FFmpegError)):
            open_container(file, demuxer, ("h264",), MediaLimits())
