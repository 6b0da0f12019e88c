"""Which frames reach the model. SmolVLM2 takes them singly, and Qwen2.5-VL in pairs."""

from fractions import Fraction
from functools import cache
from unittest import mock

import numpy as np
import pytest

from foveal import LLM
from foveal.errors import MediaError, PromptTooLongError, RequestError
from tests.support.engines import greedy, noise, user
from tests.support.media_fixtures import counter_clip, counter_frame, read_counter, with_frames_overwritten
from tests.support.qwen import IMAGE, save_qwen_vl

clip_of = cache(counter_clip)  # ten frames a second
UNEVEN_TIMES = (*(index / 30 for index in range(30)), *range(1, 10))
FOUR_TOKENS_A_PAIR = {"max_pixels": 56 * 56}


@pytest.fixture(scope="module")
def singly(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), "2.5")


@pytest.fixture(scope="module")
def in_pairs(qwen):
    return LLM(qwen, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)


def watch(llm, video, text="", **options):
    """The numbers on the frames that the tower is given, and the report."""
    core = llm._engine._core
    with mock.patch.object(core, "add", wraps=core.add) as add:
        messages = user({"type": "video", "video": video}, text)
        [output] = llm.chat(messages, greedy(1), mm_processor_kwargs=options)
    spans = add.call_args.args[0].prepared.prompt.spans
    return [read_counter(frame) for span in spans for frame in span.unit.pixels], output.media[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 13, 26, 39]),
        ({"fps": -1, "num_frames": -1}, [0, 13, 26, 39]),
        ({"fps": 0.5}, [0, 39]),
        ({"fps": 0.01}, [0]),
        ({"fps": 2}, [0, 5, 11, 16, 22, 27, 33, 39]),
        ({"num_frames": 3}, [0, 19, 39]),
        ({"fps": 2, "num_frames": 3}, [0, 19, 39]),
        ({"fps": 0.5, "num_frames": 3}, [0, 39]),
        ({"start": 1.5}, [20, 30]),
        ({"end": 2}, [0, 10]),
        ({"start": 3, "end": 99, "fps": 2}, [30, 35]),
        ({"start": 0.3, "end": 0.7, "fps": 10}, [3, 4, 5, 6]),
        ({"start": 1, "end": 1.3, "fps": 100}, [10, 11, 12]),
        ({"start": 1.25, "end": 1.75}, [13]),
        ({"start": 1, "end": 3, "num_frames": 4}, [10, 15, 20, 25]),
        ({"end": 4, "fps": 4, "num_frames": 5}, [0, 10, 20, 30]),
    ],
    ids=str,
)
def test_options_choose_frames_and_the_report_gives_their_times(singly, options, expected):
    numbers, report = watch(singly, clip_of(40), **options)
    assert numbers == expected
    assert report.frame_times == pytest.approx([number / 10 for number in expected])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 6, 11, 17, 22, 28, 33, 39]),
        ({"num_frames": 3}, [0, 20, 39, 39]),
        ({"start": 0.4, "end": 3}, [10, 15, 20, 25]),
        ({"start": 1, "end": 2.2}, [10, 15, 20, 20]),
        ({"start": 1.4, "end": 1.9}, [15, 15]),
        ({"start": 1, "end": 3, "num_frames": 4}, [10, 15, 20, 25]),
    ],
    ids=str,
)
def test_pairs_lie_on_the_clips_own_clock(in_pairs, options, expected):
    assert watch(in_pairs, clip_of(40), **options)[0] == expected


@pytest.mark.parametrize("count", [1, 3, 9])
def test_num_frames_is_a_ceiling(singly, count):
    assert watch(singly, clip_of(count), num_frames=16)[0] == list(range(count))


@pytest.mark.parametrize("offset", [0, 5])
def test_a_variable_rate_is_sampled_by_time(singly, offset):
    clip = clip_of(39, times=tuple(offset + time for time in UNEVEN_TIMES))
    numbers, report = watch(singly, clip, start=0, end=9, fps=1)
    assert (numbers, report.frame_times) == ([0, *range(30, 38)], tuple(range(9)))
    numbers, report = watch(singly, clip, num_frames=5)
    assert report.frame_times == pytest.approx([UNEVEN_TIMES[number] for number in numbers])
    assert len(numbers) == 5
    assert min(np.diff(report.frame_times)) >= 2  # by index, four would lie in the first second


def test_a_frame_that_is_long_on_show_is_repeated_only_in_pairs(singly, in_pairs):
    clip = clip_of(39, times=UNEVEN_TIMES)
    alone, paired = (watch(llm, clip, fps=2)[0] for llm in (singly, in_pairs))
    assert len(set(alone)) == len(alone) < 18 <= len(paired)


@pytest.mark.parametrize(
    ("options", "alone", "paired"),
    [
        ({"end": 1, "fps": 10}, range(0, 30, 3), range(0, 30, 3)),
        ({"end": 1, "num_frames": 10}, range(0, 30, 3), range(0, 30, 3)),
        ({"start": 2, "end": 4, "fps": 3}, [31, 32], [31, 31, 31, 32, 32, 32]),
        ({"start": 2.4, "end": 4, "fps": 2}, [32], [32, 32]),
    ],
    ids=str,
)
def test_a_window_of_a_variable_rate_takes_its_own_frames(singly, in_pairs, options, alone, paired):
    clip = clip_of(39, times=UNEVEN_TIMES)
    assert [watch(llm, clip, **options)[0] for llm in (singly, in_pairs)] == [list(alone), list(paired)]


def test_a_window_in_which_no_frame_appears_says_so(singly):
    numbers, report = watch(singly, clip_of(39, times=UNEVEN_TIMES), start=2.2, end=2.8)
    assert (numbers, "no frame appears between 2.2 and 2.8 s" in report.notes[0]) == ([31], True)


def test_a_slid_window_shares_frames_that_lie_between_ticks(singly):
    clip = clip_of(130, fps=Fraction(30000, 1001))
    assert watch(singly, clip, start=1, end=3)[0] == [30, 60]
    assert watch(singly, clip, start=2, end=4)[0] == [60, 90]


def test_frames_from_late_in_a_clip_keep_their_rate(singly, in_pairs):
    video = [counter_frame(n) for n in range(8)], {"fps": 10, "frames_indices": range(600, 680, 10)}
    for llm in (singly, in_pairs):
        assert watch(llm, video, fps=1, do_sample_frames=False)[1].notes == ()
        assert watch(llm, video, fps=1)[0] == watch(llm, video, start=0, fps=1)[0] == list(range(8))
        assert watch(llm, video, start=62, end=66, fps=1)[0] == [2, 3, 4, 5]
        with pytest.raises(RequestError, match="between 0 and 30 s; they lie from 60 to 67 s"):
            watch(llm, video, end=30)


def test_uneven_frames_that_are_handed_over_are_sampled_by_time(singly, in_pairs):
    metadata = {"fps": 30, "frames_indices": [round(time * 30) for time in UNEVEN_TIMES]}
    video = [counter_frame(number) for number in range(39)], metadata
    assert watch(singly, video, num_frames=4)[1].frame_times == (0, 3, 6, 9)
    assert watch(in_pairs, video, num_frames=39)[0] == [*range(39), 38]


def test_frames_that_are_handed_over_are_all_taken_unless_an_option_chooses(singly):
    frames = [counter_frame(number) for number in range(8)]
    numbers, report = watch(singly, frames, fps=4)
    assert (numbers, report.frame_times) == (list(range(8)), tuple(number / 4 for number in range(8)))
    assert watch(singly, frames, num_frames=2)[0] == [0, 7]
    assert watch(singly, frames, fps=4, start=1)[0] == [4, 5, 6, 7]
    assert watch(singly, (frames, {"fps": 4}))[0] == list(range(8))
    assert watch(singly, (frames, {"fps": 4}), fps=1)[0] == [0, 7]


def test_the_frames_own_times_outrank_a_rate_and_the_report_says_so(in_pairs):
    video = [counter_frame(number) for number in range(4)], {"fps": 4}
    assert watch(in_pairs, video, fps=4, do_sample_frames=False)[1].notes == ()
    numbers, report = watch(in_pairs, video, fps=1, do_sample_frames=False)
    assert (numbers, report.frame_times) == ([0, 1, 2, 3], (0, 0.25, 0.5, 0.75))
    assert "fps=1 has no effect" in report.notes[0]


def test_each_video_has_its_own_entry_in_a_list_of_rates(singly):
    messages = user(*[{"type": "video", "video": clip_of(40)}] * 2)
    [output] = singly.chat(messages, greedy(1), mm_processor_kwargs={"fps": [0.5, 1]})
    assert [len(report.frame_times) for report in output.media] == [2, 4]
    with pytest.raises(RequestError, match="3 entries for 2 videos"):
        singly.chat(messages, greedy(1), mm_processor_kwargs={"fps": [1, 2, 3]})


@pytest.mark.parametrize("context", [100, 151, 202])
@pytest.mark.parametrize("text", ["", "x" * 30])
def test_frames_are_thinned_to_the_tokens_left(qwen, context, text):
    llm = LLM(qwen, max_model_len=context, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)
    numbers, report = watch(llm, clip_of(100, fps=2), text)
    [output] = llm.chat(user({"type": "video", "video": clip_of(100, fps=2)}, text), greedy(1))
    assert 1 <= context - len(output.prompt_token_ids) < 1 + 2 + 4  # the answer, the seams, and no pair
    assert (numbers[0], numbers[-1]) == (0, 99)
    assert report.frame_times == tuple(number / 2 for number in numbers)
    assert report.notes == (f"{len(numbers)} frames are used instead of 100, to fit the context",)


def test_a_short_video_stays_whole_beside_a_long_one(qwen):
    llm = LLM(qwen, max_model_len=150, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)
    messages = user(*({"type": "video", "video": clip} for clip in (clip_of(100, fps=2), clip_of(40))))
    long, short = llm.chat(messages, greedy(1))[0].media
    assert (len(short.frame_times), short.notes) == (8, ())
    assert 8 < len(long.frame_times) < 100


def test_a_video_takes_the_room_of_what_is_dropped_and_nothing_of_that_stays(qwen):
    llm, video = LLM(qwen, max_model_len=100), {"video": clip_of(100, fps=2), **FOUR_TOKENS_A_PAIR}
    [alone] = llm.chat(user(video), greedy(1))
    [output] = llm.chat(user(noise(280, 280), video), greedy(1), drop_oldest_media=True)
    assert [report.dropped for report in output.media] == [True, False]
    assert output.prompt_token_ids == alone.prompt_token_ids

    data = {"image": [noise(280, 280), noise(56, 56)]}
    prompt = {"prompt_token_ids": llm.get_tokenizer().encode(IMAGE * 2), "multi_modal_data": data}
    [output] = llm.generate(prompt, greedy(1), drop_oldest_media=True)
    assert len(output.prompt_token_ids) == 1 + 4 + 1


def test_a_thinned_window_stays_on_the_clock(qwen):
    llm = LLM(qwen, max_model_len=100, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)
    numbers, report = watch(llm, clip_of(100, fps=2), start=8)
    assert numbers == [*range(16, 100, 4), 96]
    assert "instead of 84" in report.notes[0]


def test_a_window_beyond_the_limit_on_frames_is_thinned_unless_its_rate_was_asked_for(qwen):
    llm = LLM(qwen, media_limits={"max_frames": 10}, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)
    assert watch(llm, clip_of(100), start=0)[0] == list(range(0, 100, 10))
    with pytest.raises(MediaError, match="20 frames exceed the limit of 10"):
        watch(llm, clip_of(100), start=0, fps=2)


@pytest.mark.parametrize("options", [{"fps": 2}, {"num_frames": 100}, {"do_sample_frames": False}], ids=str)
def test_frames_that_were_asked_for_are_refused_rather_than_thinned(qwen, options):
    llm = LLM(qwen, max_model_len=100, mm_processor_kwargs=FOUR_TOKENS_A_PAIR)
    with pytest.raises(PromptTooLongError, match=r"video 1: 200.*num_frames or fps"):
        watch(llm, clip_of(100, fps=2), **options)


def test_a_lost_frame_gives_way_to_its_neighbour_with_its_true_time(singly):
    numbers, report = watch(singly, with_frames_overwritten(clip_of(40, keyframe_interval=1), [20]), start=0)
    assert (numbers, report.frame_times) == ([0, 10, 21, 30], (0, 1, 2.1, 3))
    assert "1 of 40 frames are damaged" in report.notes[0]


def test_lost_frames_do_not_put_the_end_out_of_reach(singly):
    numbers, report = watch(singly, with_frames_overwritten(clip_of(40, keyframe_interval=1), range(11, 17)))
    assert (numbers, report.frame_times) == ([0, 10, 26, 39], (0, 1, 2.6, 3.9))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        *(({"fps": value}, "fps") for value in (0, -2, float("nan"), float("inf"), "2", True, [], [[1]])),
        ({"fps": np.array([1, 2])}, "fps"),
        *(({"num_frames": value}, "num_frames") for value in (0, -2, 2.5, "8", True)),
        *(({"start": value}, "start") for value in (-1e10, 4, float("nan"), "0:01")),
        *(({"end": value}, "end") for value in (0, -1, float("nan"))),
        ({"start": 2, "end": 2}, "end"),
        ({"do_sample_frames": "no"}, "do_sample_frames"),
        ({"do_sample_frames": False, "num_frames": 2}, "do_sample_frames"),
        ({"do_sample_frames": False, "start": 1}, "do_sample_frames"),
    ],
    ids=str,
)
def test_bad_values_are_refused_by_name(singly, options, name):
    with pytest.raises(RequestError, match=name) as caught:
        watch(singly, clip_of(40), **options)
    assert caught.value.param == name


@pytest.mark.parametrize("drop_oldest_media", [False, True])
def test_a_prompt_that_fits_is_tokenised_once(singly, drop_oldest_media):
    tokenizer = singly._engine._planner.tokenizer
    messages = user(noise(), {"type": "video", "video": clip_of(40)}, "What happens?")
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        singly.chat(messages, greedy(1), drop_oldest_media=drop_oldest_media)
    assert encode.call_count == 1
