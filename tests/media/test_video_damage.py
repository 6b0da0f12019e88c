"""Videos that are cut short, damaged, or joined from parts."""

import io
import re
from unittest import mock

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.errors import MediaError
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from foveal.media.video import FramesLost, chosen, open_video
from tests.media.clips import ACCESS, KINDS, clip_of, numbers, remuxed
from tests.support.decoders import in_this_process
from tests.support.media_fixtures import (
    clip_bytes,
    counter_clip,
    counter_frame,
    noise,
    with_frames_overwritten,
)


def test_a_cut_last_packet_is_left_out_on_opening(tmp_path):
    video = open_video(remuxed(clip_of("h264"), tmp_path / "clip.mp4", movflags="faststart")[:-3], ACCESS)
    assert video.notes == ("the file is unfinished or cut short, after 99 frames",)
    assert video.times.tolist() == [number / 10 for number in numbers(video)]
    assert (video.fps, video.frame_count) == (10, 99)


def test_damage_found_while_decoding_yields_a_clip_to_plan_again():
    video = open_video(with_frames_overwritten(clip_of("h264"), [41, 71]), ACCESS)
    with pytest.raises(FramesLost) as caught:
        numbers(video, [0, 41])
    rest = caught.value.video
    assert numbers(rest) == [number for number in range(100) if number not in (41, 71)]
    assert (rest.times[41], rest.frames_at([4.1]), rest.duration) == (4.2, [40], 10)
    assert "2 of 100 frames" in rest.notes[0]
    assert (video.frame_count, video.notes) == (100, ())
    assert rest.digest() != video.digest()


def test_a_frame_that_the_decoder_would_patch_up_counts_as_lost():
    file = io.BytesIO()
    intact = clip_bytes([noise(64, 48, seed=number) for number in range(10)])
    with av.open(io.BytesIO(intact)) as source, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        *packets, last = (packet for packet in source.demux() if packet.size)
        half = bytes(last)[4 : last.size // 2]
        cut = av.Packet(len(half).to_bytes(4) + half)
        cut.pts, cut.dts, cut.duration, cut.time_base = last.pts, last.dts, last.duration, last.time_base
        for packet in [*packets, cut]:
            packet.stream = stream
            output.mux(packet)
    with pytest.raises(FramesLost, match="1 of 10 frames"):
        numbers(open_video(file.getvalue(), ACCESS))


def test_heavy_loss_is_refused():
    with pytest.raises(MediaError, match="too badly damaged") as caught:
        numbers(open_video(with_frames_overwritten(clip_of("h264"), range(30, 90)), ACCESS))
    assert not isinstance(caught.value, FramesLost)


@pytest.mark.parametrize("kind", ["faststart", "vp9", "ts", "fragmented", "live webm"])
def test_a_half_written_file_is_read_as_far_as_it_had_come(tmp_path, kind):
    whole = clip_of(kind) if kind in KINDS else remuxed(clip_of("h264"), tmp_path / "a.mp4", movflags=kind)
    cut = len(whole) * 7 // 10
    (path := tmp_path / "growing").write_bytes(whole[:cut])
    video = open_video(path, ACCESS)
    digest = video.digest()
    with path.open("ab") as file:
        file.write(whole[cut:])
    assert (20 < video.frame_count < 90, video.digest()) == (True, digest)
    assert numbers(video) == [round(time * 10) for time in video.times]
    assert open_video(path, ACCESS).frame_count == 100
    path.write_bytes(whole[::-1])
    with pytest.raises(MediaError, match="changed or vanished"):
        numbers(video)


@pytest.mark.parametrize("kind", ["fragmented", "ts", "live webm"])
def test_a_recording_may_end_at_any_byte(kind):
    whole = clip_of(kind)
    middle = whole.rindex(b"moof") - 12 if kind == "fragmented" else len(whole) * 4 // 5
    counts = [open_video(whole[:cut], ACCESS).frame_count for cut in range(middle, middle + 210, 3)]
    assert 50 < min(counts) <= max(counts) < 100


def test_a_transport_stream_is_sought_in_and_its_clock_may_not_jump_back():
    with in_this_process(), mock.patch.object(chosen, "every_frame", side_effect=AssertionError):
        assert numbers(open_video(clip_of("ts"), ACCESS), [65, 95]) == [65, 95]
    with pytest.raises(MediaError, match="clock jumps back"):
        open_video(clip_of("ts") * 2, ACCESS)


@pytest.mark.parametrize("filling", [0, 20_000, 200_000])
def test_a_transport_stream_is_read_past_a_hole(filling):
    whole = counter_clip(600, container="mpegts", keyframe_interval=20)
    video = open_video(
        whole[: len(whole) * 47 // 100] + bytes(filling) + whole[len(whole) * 53 // 100 :], ACCESS
    )
    assert (video.times[-1], 540 <= video.frame_count < 570) == (pytest.approx(59.9), True)
    assert numbers(video) == [round(time * 10) for time in video.times]
    assert re.fullmatch(r"the video has no frames from 2\d.\d to 3\d.0 s", video.notes[0])


def test_matroska_tells_of_a_hole_and_of_an_end_that_was_never_written():
    whole = counter_clip(600, container="matroska", seekable=False, keyframe_interval=20)
    half = len(whole) // 2
    video = open_video(whole[:half] + bytes(500) + whole[half + 500 :], ACCESS)
    assert (video.times[-1], "has no frames from" in video.notes[0]) == (pytest.approx(59.9), True)
    assert "cut short" in open_video(whole[:half] + bytes(half), ACCESS).notes[0]


def test_a_transport_stream_goes_on_when_its_streams_are_renumbered():
    options = {"container": "mpegts", "muxer_options": {"mpegts_start_pid": "500", "tables_version": "1"}}
    later = clip_bytes(map(counter_frame, range(100, 130)), times=[11 + n / 10 for n in range(30)], **options)
    video = open_video(clip_of("ts") + later, ACCESS)
    assert (video.frame_count, numbers(video)[-30:]) == (129, list(range(100, 130)))


def test_segments_that_are_joined_lose_no_frame():
    later = clip_bytes(
        map(counter_frame, range(100, 130)), times=np.arange(102, 132) / 10, container="mpegts"
    )
    video = open_video(clip_of("ts") + later, ACCESS)
    assert (video.notes, numbers(video)) == ((), list(range(130)))


@pytest.mark.parametrize("kind", ["mkv", "live webm", "ts", "fragmented"])
def test_an_end_that_cannot_be_read_is_a_failure(kind):
    whole = clip_of(kind)
    with pytest.raises(MediaError, match=r"damaged after \d.\d s"):
        open_video(whole[: len(whole) * 6 // 10] + b"\x01" * 50_000, ACCESS)


def test_a_gif_tells_that_it_is_cut():
    assert "cut short" in open_video(clip_of("gif")[: len(clip_of("gif")) // 2], ACCESS).notes[0]


@pytest.mark.parametrize("which", [1, -2])
@pytest.mark.parametrize("damage", [bytes(8), b"\xff" * 8])
def test_a_bad_fragment_is_not_taken_for_the_end(which, damage):
    whole = clip_of("fragmented")
    start = [found.start() - 4 for found in re.finditer(b"moof", whole)][which]
    with pytest.raises(MediaError, match=r"damaged after \d.9 s"):
        open_video(whole[:start] + damage + whole[start + 8 :], ACCESS)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["h264", "vp9", "gif", "fragmented"]),
    st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_a_damaged_file_is_read_at_its_stated_size_or_refused(kind, changes):
    data = bytearray(clip_of(kind))
    for position, value in changes:
        data[position % len(data)] = value
    try:
        video = open_video(data, MediaAccess(limits=MediaLimits(max_pixels=10**5, max_frames_walked=1000)))
        shapes = {frame.shape for frame in video.decode([0, video.frame_count - 1])}
        outcome = shapes == {(video.height, video.width, 3)} and (np.diff(video.times) > 0).all()
    except MediaError as error:
        outcome = str(error).isprintable()
    assert outcome
