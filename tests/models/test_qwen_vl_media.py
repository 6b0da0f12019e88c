"""Sizes, pixels, frames and prompts, which need no weights."""

import json
import shutil
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from qwen_vl_utils import vision_process
from transformers.video_utils import VideoMetadata

from foveal import LLM
from foveal.engine.request import Job
from foveal.errors import MediaError, PromptTooLongError, RequestError
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from foveal.media.video import Video, open_video
from foveal.models.qwen_vl import model
from foveal.models.registry import family_of
from foveal.prompt.frames import FrameChoice
from foveal.prompt.inputs import PromptOptions
from foveal.prompt.placeholders import Outline, padded
from foveal.prompt.processor import Timeline
from foveal.prompt.truncation import Truncation
from foveal.tokenizer.tokenizer import Tokenizer
from tests.support.engines import greedy, noise, user
from tests.support.media_fixtures import counter_clip, read_counter
from tests.support.qwen import (
    GENERATIONS,
    VIDEO,
    Reference,
    frames,
    qwen_tokenizer,
    raw_prompt,
    reference_processor,
    save_qwen_vl,
    timed,
)
from tests.support.shared import shared_file

every_generation = pytest.mark.parametrize("generation", GENERATIONS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda generation: save_qwen_vl(tmp_path_factory.mktemp("qwen"), generation))


@pytest.fixture(scope="module")
def llm_of(folder_of):
    return cache(lambda generation: LLM(folder_of(generation)))


def processor_of(folder):
    checkpoint = Checkpoint(str(folder))
    return family_of(checkpoint).processor(checkpoint)


def plan_of(processor, video, **options):
    video = video if isinstance(video, Video) else open_video(video, MediaAccess())
    clip = FrameChoice(video, options, processor).clip()
    return clip, processor.plan_video(clip, options)


def probed_file(count, fps, width, height):
    """A file that has been probed, but is too long for a test to encode."""
    video = open_video(counter_clip(1), MediaAccess())
    video.width, video.height, video.fps, video.duration = width, height, fps, count / fps
    video.frame_count = video.source_frame_count = count
    video.times = np.arange(count) / fps
    return video


def as_patches(pixels, side):
    """[frames, height, width, 3] in the order of transformers' rows."""
    count, height, width, _ = pixels.shape
    split = pixels.reshape(count // 2, 2, height // side // 2, 2, side, width // side // 2, 2, side, 3)
    return split.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 6 * side * side)


SIZES = [(161, 184), (1, 1), (26, 28), (257, 27), (22, 3), (200, 1), (13, 500)]
SIZES += [(side, 112) for side in (41, 42, 43, 47, 48, 49, 69, 70, 71, 80, 81)]
UNSCALED = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


@pytest.mark.parametrize("generation", ["2.5", "3"])
@pytest.mark.parametrize("limits", [None, (3136, 6272), (1, 784), (12544, 12544)], ids=str)
def test_pixels_equal_the_reference_around_every_rounding_edge(folder_of, generation, limits):
    ours, theirs = processor_of(folder_of(generation)), reference_processor(folder_of(generation))
    options = {"size": {"shortest_edge": limits[0], "longest_edge": limits[1]}} if limits else {}
    side = theirs.image_processor.patch_size
    for size in [*SIZES, *(size[::-1] for size in SIZES)]:
        image = noise(*size)
        plan = ours.plan_image(open_image(image, MediaAccess()), options, 0)
        expected = theirs.image_processor(image, **options, **UNSCALED)["pixel_values"]
        assert np.array_equal(as_patches(next(iter(plan.cut())).repeat(2, 0), side), expected), size
        assert 4 * plan.slots[0].rows == plan.slots[0].cost == len(expected), size

        pixels = frames(3, *size)
        _, plan = plan_of(ours, pixels, **options)
        tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        expected = theirs.video_processor(
            tensor, do_sample_frames=False, input_data_format="channels_first", **options, **UNSCALED
        )["pixel_values_videos"]
        assert np.array_equal(as_patches(np.concatenate(list(plan.cut())), side), expected), size


FILES = [(3, 30), (9, 10), (47, 10), (301, 29.97), (1234, 24), (9000, 30), (108_000, 30)]


@pytest.mark.parametrize("generation", ["2", "2.5"])
@pytest.mark.parametrize("size", [(64, 48), (640, 360), (1080, 1920)], ids=str)
@pytest.mark.parametrize("options", [{}, {"fps": 0.7}, {"max_pixels": 200_000}], ids=str)
def test_a_files_frames_and_size_are_those_of_qwen_vl_utils(folder_of, generation, size, options):
    processor = processor_of(folder_of(generation))
    for count, fps in FILES:
        whole = torch.empty(count, 3, size[1], size[0], dtype=torch.uint8, device="meta")
        reader = mock.Mock(return_value=(whole, None, {"video_fps": fps}))
        with (
            mock.patch.object(vision_process, "get_video_reader_backend", return_value="torchvision"),
            mock.patch.object(vision_process.io, "read_video", reader, create=True),
            mock.patch.object(vision_process.transforms.functional, "resize") as resize,
        ):
            (_, metadata), rate = vision_process.fetch_video({"video": "", **options}, 14, True, True)
        clip, plan = plan_of(processor, probed_file(count, fps, *size), **options)
        assert (clip.indices, clip.rate) == (metadata["frames_indices"].tolist(), rate)
        assert list(plan.size[::-1]) == resize.call_args.args[1]


@pytest.mark.parametrize("size", [(64, 48), (1920, 1080)], ids=str)
@pytest.mark.parametrize("capped", [False, True])
def test_a_files_frames_and_size_are_those_of_transformers_for_qwen3(folder_of, tmp_path, size, capped):
    folder = shutil.copytree(folder_of("3"), tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["video_processor"]["cap_pixels_per_frame"] = capped
    (folder / "processor_config.json").write_text(json.dumps(settings))
    theirs = transformers.AutoVideoProcessor.from_pretrained(folder)
    for count, fps in FILES:
        indices = theirs.sample_frames(VideoMetadata(count, fps)).tolist()
        clip, plan = plan_of(processor_of(folder), probed_file(count, fps, *size))
        assert clip.indices == indices
        assert sum(slot.cost for slot in plan.slots) == theirs.get_num_of_video_patches(
            len(indices), *size[::-1]
        )


@pytest.mark.parametrize("count", [1, 3, 9])
def test_the_last_frame_of_a_short_clip_fills_its_pair(folder_of, count):
    _, plan = plan_of(processor_of(folder_of("2.5")), counter_clip(count), num_frames=16, max_pixels=3136)
    assert [read_counter(frame) for pair in plan.cut() for frame in pair] == [*range(count), count - 1]


@every_generation
def test_a_slid_window_encodes_only_its_new_pairs(llm_of, generation):
    clip = counter_clip(200)

    def watch(**window):
        part = {"type": "video", "video": clip, "fps": 2, "max_pixels": 3136, **window}
        return llm_of(generation).chat(user(part), greedy(1))[0].media[0]

    first, slid, longer = watch(start=2, end=6), watch(start=3.7, end=8), watch(end=10)
    assert first.frame_times == (2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5)
    assert first.cached == (False,) * 4
    assert slid.frame_times == (4, 4.5, 5, 5.5, 6, 6.5, 7, 7.5)
    assert slid.cached == (True, True, False, False)
    assert longer.cached == (False, False, *(True,) * 6, False, False)


@every_generation
def test_a_windows_frames_have_one_size_however_long_it_or_the_clip_is(folder_of, generation):
    processor = processor_of(folder_of(generation))
    plans = [
        plan_of(processor, probed_file(count, 30, 1920, 1080), start=start, end=end)[1]
        for count, start, end in ((300, 0, 1), (300, 2, 10), (108_000, 10, 12), (108_000, 0, 3600))
    ]
    assert len({plan.size for plan in plans}) == 1
    assert 700 < plans[0].slots[0].rows <= 768


def test_thinning_keeps_the_size_that_all_frames_would_have_had(llm_of):
    """Qwen3-VL's frames share a budget, so fewer and larger ones would take as many tokens."""
    part = {"type": "video", "video": counter_clip(150, width=128, height=96, fps=1)}
    options = {"size": {"shortest_edge": 4096, "longest_edge": 150 * 96 * 64}}
    [output] = llm_of("3").chat(user(part), greedy(1), mm_processor_kwargs=options)
    [report] = output.media
    assert 990 < len(output.prompt_token_ids) < 1024
    assert report.size == (64, 64)
    assert report.notes == (f"{len(report.frame_times)} frames are used instead of 150, to fit the context",)


def test_limits_on_pixels_bound_each_of_qwen3s_frames(folder_of):
    processor, video = processor_of(folder_of("3")), frames(6, 320, 160)
    assert plan_of(processor, video)[1].size == (320, 160)
    assert plan_of(processor, video, max_pixels=128 * 64)[1].size == (128, 64)
    assert plan_of(processor, video, min_pixels=640 * 320)[1].size == (640, 320)


@pytest.mark.parametrize("marker", [VIDEO, "<|video_pad|>"])
def test_a_full_stop_joins_the_first_timestamp(folder_of, llm_of, marker):
    prompt = raw_prompt(f"Watch.{marker}Well?", videos=[timed(frames(4), 2)])
    ids = llm_of("3").generate(prompt, greedy(1))[0].prompt_token_ids
    assert ids == Reference(folder_of("3"), prompt).token_ids
    assert reference_processor(folder_of("3")).tokenizer.convert_tokens_to_ids(".<") in ids


def test_a_full_stop_joins_the_first_timestamp_in_the_real_vocabulary(folder_of, tmp_path):
    source = shared_file("checkpoints/qwen-vocabulary")
    lines = (source / "merges.txt").read_text(encoding="utf-8").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if not line.startswith("#version")]
    tokenizer = qwen_tokenizer(json.loads((source / "vocab.json").read_text(encoding="utf-8")), merges)
    tokenizer.save_pretrained(tmp_path)
    tiny = reference_processor(folder_of("3"))
    theirs = type(tiny)(tiny.image_processor, tokenizer, tiny.video_processor)
    text, (pixels, metadata) = f"Watch.{VIDEO}Then?", timed(frames(4), 2)
    expected = theirs(text=text, videos=[pixels], video_metadata=[dict(metadata)], do_sample_frames=False)

    processor = processor_of(folder_of("3"))
    outline = Outline.of_text(text, processor, add_special_tokens=True)
    plans, ours = [plan_of(processor, (pixels, metadata))[1]], Tokenizer(Checkpoint(str(tmp_path)))
    ids, _ = padded(outline.compact(plans, ours), plans, ours)
    assert ids == expected["input_ids"][0]
    assert ids[1] == 15757


@every_generation
def test_frames_without_a_rate_are_taken_as_transformers_takes_them(folder_of, llm_of, generation):
    pixels = frames(4)
    [output] = llm_of(generation).generate(raw_prompt(VIDEO, videos=[pixels]), greedy(1))
    expected = reference_processor(folder_of(generation))(text=VIDEO, videos=[pixels], do_sample_frames=False)
    assert output.prompt_token_ids == expected["input_ids"][0]
    assert ["24 fps is assumed" in note for note in output.media[0].notes] == [True] * (generation != "2")


@pytest.mark.parametrize("name", ["2-VL-2B", "2.5-VL-3B", "3-VL-2B"])
def test_the_published_models_warn_about_a_photo_and_a_minute_of_video(name):
    processor = processor_of(shared_file(f"checkpoints/Qwen{name}-Instruct"))
    photo = open_image(np.zeros((3000, 4000, 3), np.uint8), MediaAccess())
    [note] = processor.plan_image(photo, {}, 0).cpu_notes
    assert "minutes to encode on a CPU" in note
    assert "lower max_pixels" in note
    assert processor.plan_image(photo, {"max_pixels": 1_000_000}, 0).cpu_notes == ()
    [note] = plan_of(processor, probed_file(1800, 30, 1920, 1080))[1].cpu_notes
    assert "max_pixels, fps or num_frames" in note


def test_the_warning_comes_before_any_encoding(folder_of, caplog, monkeypatch):
    monkeypatch.setattr("foveal.models.qwen_vl.processor._CPU_OPERATIONS_A_MINUTE", 1e5)
    encode, heard = model.Encoder.__call__, []
    monkeypatch.setattr(model.Encoder, "__call__", lambda *a: heard.append(caplog.text) or encode(*a))
    [output] = LLM(folder_of("2")).chat(user(noise()), greedy(1))
    [note] = output.media[0].notes
    assert "on a CPU" in note
    assert note in heard[0]


@every_generation
def test_extreme_strips_are_refused(llm_of, generation):
    for part in (noise(4096, 18), noise(1, 499), {"type": "video", "video": frames(2, 4096, 18)}):
        with pytest.raises(MediaError, match=r"(image|video) 1: \d+x\d+ is too narrow a strip.* 200 times"):
            llm_of(generation).chat(user(part), greedy(1))


def test_a_lone_limit_on_pixels_moves_the_other(llm_of):
    def size(**options):
        return (
            llm_of("3").chat(user(noise(100, 100)), greedy(1), mm_processor_kwargs=options)[0].media[0].size
        )

    assert (size(), size(max_pixels=128 * 128), size(min_pixels=320 * 320)) == (
        (256,) * 2,
        (128,) * 2,
        (320,) * 2,
    )


def test_a_picture_that_fits_the_grid_can_be_left_as_it_is(llm_of):
    [output] = llm_of("3").chat(user(noise(64, 32)), greedy(1), mm_processor_kwargs={"do_resize": False})
    assert output.media[0].size == (64, 32)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_pixels": 0}, RequestError, "max_pixels must be"),
        ({"min_pixels": "many"}, RequestError, "min_pixels must be"),
        ({"min_pixels": 9000, "max_pixels": 8000}, RequestError, "exceeds max_pixels"),
        ({"size": {"height": 28}}, RequestError, "'height' is not supported"),
        ({"size": {"longest_edge": float("nan")}}, RequestError, "size.longest_edge must be"),
        ({"do_resize": False}, RequestError, "multiples of"),
        ({"total_pixels": 9000}, RequestError, "'total_pixels' is not supported"),
        ({"min_pixels": 10**12}, PromptTooLongError, "lower .*max_pixels"),
    ],
    ids=str,
)
@pytest.mark.parametrize("generation", ["2.5", "3"])
def test_bad_sizes_are_refused_by_name(llm_of, generation, options, error, cause):
    for part in (noise(100, 50), {"type": "video", "video": frames(2, 100, 50)}):
        with pytest.raises(error, match=cause):
            llm_of(generation).chat(user(part), greedy(1), mm_processor_kwargs=options)


@every_generation
def test_the_rules_end_at_768_frames(folder_of, generation):
    assert processor_of(folder_of(generation)).count_frames(Timeline(108_000, 30, 3600), 2) == 768


@every_generation
@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_takes_a_video_whole_with_its_brackets_and_times(llm_of, generation, side):
    engine = llm_of(generation)._engine
    prompt = raw_prompt(f"12{VIDEO}34", videos=[timed(frames(4), 2)], do_sample_frames=False)

    def ids(truncation):
        job = Job(prompt, greedy(1), PromptOptions(truncation=truncation))
        return engine.read_and_plan([job])[0].planned.layout.token_ids

    whole = ids(None)
    expected = (whole[2:], whole[-2:]) if side == "left" else (whole[:-2], whole[:2])
    assert tuple(ids(Truncation(len(whole) - cut, side)) for cut in (2, 3)) == expected
