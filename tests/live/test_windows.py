"""Which frames each answer sees, and what it costs."""

import asyncio
import math
import os
import threading
from contextlib import aclosing
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from foveal import LLM, AsyncLLM, MediaError, RequestError
from foveal.core.units import Unit
from foveal.live import windows
from foveal.live.source import Dropped, Shot
from foveal.live.windows import Schedule, windows_of
from tests.support.engines import bits, greedy, recorded_logits, runner_of, user
from tests.support.families import save_family
from tests.support.media_fixtures import counter_clip, counter_frame, read_counter
from tests.support.qwen import save_qwen_vl
from tests.support.server import wait_until


def finished(path, data):
    """As a file that was written long ago, and so is not followed."""
    path.write_bytes(data)
    os.utime(path, (0, 0))
    return path


def pushed(times, numbers=None):
    return [(time, counter_frame(number)) for time, number in zip(times, numbers or range(999), strict=False)]


def watched(llm, source, **options):
    return list(llm.watch(source, "What?", greedy(3), **{"every": 1, "window": 3, "live": False} | options))


def assert_equals_requests(llm, path, fps, **options):
    outputs = watched(llm, path, fps=fps, **options)
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    for output in outputs:
        part = {"type": "video", "video": path, "start": output.start, "end": output.end, "fps": fps}
        (ordinary,) = llm.chat(user(part, "What?"), greedy(3))
        assert (output.frame_times, bits(output.request_output)) == (
            ordinary.media[0].frame_times,
            bits(ordinary),
        )
    return outputs


def test_a_file_is_answered_to_its_end_and_each_frame_is_made_once(llm, seen, tmp_path):
    path = finished(tmp_path / "clip.mp4", counter_clip(55))
    with mock.patch.object(Unit, "of", side_effect=Unit.of) as hashed:
        outputs = watched(llm, path, live=None)
    assert seen == [[0], [0, 10], [0, 10, 20], [10, 20, 30], [20, 30, 40], [30, 40, 50]]
    assert [(each.start, each.end) for each in outputs] == [(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (3, 5.5)]
    assert ([each.num_encoded_units for each in outputs], hashed.call_count) == ([1] * 6, 6)
    assert outputs[-1].frame_times == (3, 4, 5)


@pytest.mark.parametrize(
    ("clip", "options"),
    [
        ({"container": "matroska", "fps": Fraction(30000, 1001)}, {"fps": 3, "every": 0.7, "window": 1.5}),
        ({"container": "mpegts"}, {"fps": 2, "every": 4, "window": 1}),
        ({"times": [index**1.5 / 100 for index in range(80)], "rotation": 90}, {"fps": 1}),
    ],
)
def test_an_answer_has_the_bits_of_an_ordinary_request(llm, tmp_path, clip, options):
    assert (
        len(assert_equals_requests(llm, finished(tmp_path / "clip", counter_clip(80, **clip)), **options)) > 1
    )


@pytest.mark.parametrize("family", ["2.5", "qwen3.5", "gemma-moe", "minicpmv"])
def test_so_it_has_in_other_families(tmp_path, family):
    folder = save_qwen_vl(tmp_path, family) if family == "2.5" else save_family(tmp_path, family)
    llm = LLM(
        folder, max_model_len=1024, mm_processor_kwargs={"max_pixels": 64 * 64} if "5" in family else None
    )
    outputs = assert_equals_requests(llm, finished(tmp_path / "clip", counter_clip(40)), 2, window=2)
    assert outputs[-1].request_output.media[0].num_cached_units == outputs[-1].num_encoded_units > 0


def test_the_caches_hold_no_more_after_many_windows_than_after_a_few(llm):
    scheduler, held = llm._engine._core.scheduler, []
    for _ in llm.watch(pushed(range(30)), "What?", greedy(1), every=1, window=3, live=False):
        held.append((len(scheduler.pages._by_digest), len(runner_of(llm).encoder.rows)))
    assert (held[-1], held[-1][1]) == (held[5], 3)
    assert llm._engine._planner.processor_cache._bytes == 0


def test_a_jump_in_time_or_a_change_of_size_is_survived(llm, seen, caplog):
    frames = pushed([100, 101, 5, 6, 1006, 1007])
    frames[1] = 101, counter_frame(1, 128, 96)
    outputs = watched(llm, frames, window=2)
    assert seen == [[0], [0, 1], [1, 2], [2, 3], [3], [4], [4, 5]]
    assert [(each.end, each.gap) for each in outputs[-3:]] == [(5, 0), (1004, 1000), (1005, 0)]
    assert "clock jumped back" in caplog.text


def test_a_new_shape_is_followed_and_no_frame_is_stretched(llm):
    frames = [(time, np.full((64, 32, 3) if time < 2 else (32, 64, 3), 255, np.uint8)) for time in range(4)]
    shots = (Shot(time, pixels.copy) for time, pixels in frames)
    given = list(windows_of(shots, Schedule(every=1, length=2, fps=1, least_change=None)))
    lit = [[(frame.pixels.shape, (frame.pixels == 255).mean()) for frame in each.frames] for each in given]
    assert lit[1:] == [
        [((64, 32, 3), 1)] * 2,
        [((32, 64, 3), 0.25), ((32, 64, 3), 1)],
        [((32, 64, 3), 1)] * 2,
    ]
    outputs = watched(llm, frames, window=2)
    assert [each.request_output.media[0].source_size for each in outputs] == [(32, 64)] * 2 + [(64, 32)] * 2
    assert not outputs[2].request_output.media[0].cached[0]  # The older frame is now between bars.


@pytest.mark.parametrize("keeps_clock", [False, True])
@pytest.mark.parametrize(("every", "length"), [(60, 60), (10, 4), (2, 8)])
def test_a_camera_that_keeps_dropping_has_true_times_and_gaps(monkeypatch, every, length, keeps_clock):
    wall = SimpleNamespace(now=0.0)
    monkeypatch.setattr(windows, "time", SimpleNamespace(monotonic=lambda: wall.now))

    def events():
        """It gives 3 s in every 4, and a connection's first second comes all at once."""
        for opened in range(0, 124, 4):
            for tenth in range(30):
                wall.now = opened + max(1, tenth / 10)
                yield Shot(opened * keeps_clock + tenth / 10, partial(counter_frame, opened * 10 + tenth))
            for quarter in range(1, 5):
                wall.now = opened + 3 + quarter / 4
                yield Dropped(keeps_clock)

    given = list(windows_of(events(), Schedule(every, length, fps=1, least_change=None)))
    assert [math.ceil(each.end / every) for each in given][: 120 // every] == list(range(1, 120 // every + 1))
    assert all(
        frame.time == pytest.approx(read_counter(frame.pixels) / 10) for w in given for frame in w.frames
    )
    assert sum(each.gap for each in given) == pytest.approx(30 * 1.1, abs=1.2)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma-moe"])
def test_the_text_is_the_answer_and_never_the_thoughts(tmp_path, family):
    llm, switch = LLM(save_family(tmp_path, family), max_model_len=1024), {"enable_thinking": True}
    said = "Hm.\n</think>\n\ntrue" if "5" in family else "<|channel>thought\nHm.\n<channel|>true"
    tokens = llm.get_tokenizer().encode(said, False)
    for count, expected in ((len(tokens), "true"), (3, "")):
        with recorded_logits(tokens):
            (seen,) = llm.watch([counter_frame(0)], "What?", greedy(count), chat_template_kwargs=switch)
        assert (seen.text, said.startswith(seen.request_output.outputs[0].text)) == (expected, True)


def test_a_live_source_is_never_queued(llm, seen):
    has_ended = threading.Event()

    def frames():
        yield from pushed([0, 1])
        wait_until(lambda: seen)
        yield from pushed(range(2, 9), range(2, 9))
        has_ended.set()

    watch = llm.watch(frames(), "What?", greedy(1), every=1, window=2, live=True)
    next(watch)
    wait_until(lambda: has_ended.is_set() and not reading_threads())
    assert [(each.end, each.num_skipped) for each in watch] == [(9, 7)]
    assert seen == [[0], [7, 8]]


def test_a_still_scene_is_answered_once_if_that_is_asked_for(llm, seen):
    frames = pushed(range(12), [1] * 5 + [2] * 7)
    frames[2][1][...] ^= 3  # a sensor's noise
    outputs = watched(llm, frames, window=2, skip_unchanged=True)
    assert (seen, [each.num_unchanged for each in outputs]) == ([[1], [1, 2], [2, 2]], [0, 4, 0])
    assert len(watched(llm, frames, window=2)) == 12


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name == "foveal-watch"]


def test_programs_push_frames_from_one_buffer_to_one_engine(llm, tiny_smolvlm):
    async def frames(first, then_waits=False):
        buffer = counter_frame(0)
        for time in range(4):
            buffer[...] = counter_frame(first + time)
            yield time, buffer
        if then_waits:
            await asyncio.Event().wait()

    async def main():
        async with AsyncLLM(tiny_smolvlm) as engine:

            async def answers(first):
                watch = engine.watch(frames(first), "What?", greedy(3), every=1, window=3, live=False)
                return [bits(each.request_output) async for each in watch]

            async with aclosing(engine.watch(frames(0, then_waits=True), "What?", greedy(1))) as left:
                await anext(left)
            await asyncio.to_thread(wait_until, lambda: not reading_threads())
            return await asyncio.gather(answers(0), answers(50))

    alone = (watched(llm, pushed(range(4), range(first, 99))) for first in (0, 50))
    assert asyncio.run(main()) == [[bits(each.request_output) for each in outputs] for outputs in alone]


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ([], {"every": 0}, "every must be"),
        ([], {"window": 0.1}, "gives 0.1 frames"),
        ([], {"windw": 1}, "windw"),
        ([], {"mm_processor_kwargs": {"start": 1}}, "start does not apply"),
        (7, {}, "source must be a path"),
        ([(0, object())], {}, "frame 1: an image must be"),
    ],
)
def test_a_mistake_is_named(llm, source, options, cause):
    with pytest.raises((RequestError, MediaError), match=cause):
        watched(llm, source, **options)


def test_a_request_counts_back_from_the_end_and_reports_the_duration(llm, seen):
    (output,) = llm.chat(user({"type": "video", "video": counter_clip(50), "start": -2}, "What?"), greedy(1))
    assert (seen, output.media[0].duration) == ([[30, 40]], 5)
