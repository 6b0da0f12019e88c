"""A request's media options overrule the engine's, and whatever of those would contradict them."""

import numpy as np
import pytest
import torch

from foveal import LLM, RequestError
from foveal.engine.engine import Engine
from foveal.engine.request import Job
from foveal.options.engine import EngineConfig
from foveal.prompt.inputs import Parts
from tests.support.engines import greedy, noise, user
from tests.support.media_fixtures import counter_clip
from tests.support.qwen import frames, save_qwen_vl, timed


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), "2.5")


@pytest.mark.parametrize(
    ("engines", "own"),
    [
        ({"max_pixels": 10**6}, {"size": {"shortest_edge": 3136, "longest_edge": 112**2}}),
        ({"min_pixels": 448**2}, {"max_pixels": 112**2}),
    ],
)
def test_resolution(qwen, engines, own):
    [output] = LLM(qwen, mm_processor_kwargs=engines).chat(
        user(noise(224, 224)), greedy(1), mm_processor_kwargs=own
    )
    assert output.media[0].size == (112, 112)


@pytest.mark.parametrize(
    ("engines", "side"),
    [
        ({}, 448),
        ({"min_pixels": 560**2}, 448),
        ({"max_pixels": 112**2}, 112),
        ({"size": {"longest_edge": 112**2}}, 112),
    ],
    ids=str,
)
def test_low_detail_only_lowers(qwen, engines, side):
    engine = Engine(
        EngineConfig(model=str(qwen), mm_processor_kwargs=engines, max_model_len=1024), trusted=False
    )
    parts = [{"image": noise(896, 896), "detail": "low"}, {"video": frames(2, 896, 896), "detail": "low"}]
    (request,) = engine.read_and_plan([Job(Parts(parts), greedy(1))])  # within a server's limits, too
    assert [entry.plan.size for entry in request.planned.layout.items] == [(side, side)] * 2


def test_frames(tiny_smolvlm):
    def count(engines, video, **own):
        prompt = {"prompt": "<video>", "multi_modal_data": {"video": video}, "mm_processor_kwargs": own}
        [output] = LLM(tiny_smolvlm, media_io_kwargs={"video": engines}).generate(prompt, greedy(1))
        return len(output.media[0].frame_times)

    pixels, metadata = timed(frames(8), 4)
    assert count({"fps": 1}, counter_clip(40), num_frames=12) == 12
    assert count({"num_frames": 4}, (pixels, metadata), do_sample_frames=False) == 8
    assert count({"fps": 1}, (pixels, {**metadata, "do_sample_frames": False})) == 8
    assert count({"fps": 0.5}, counter_clip(40), num_frames=-1) == 2
    assert count({"do_sample_frames": False}, counter_clip(40), fps=1) == 4
    assert count({"do_sample_frames": False}, counter_clip(40), start=1) == 3


def test_options_that_do_nothing_for_a_video_are_neither_taken_nor_advised(tiny_smolvlm):
    llm, part = LLM(tiny_smolvlm, max_model_len=200), {"video": counter_clip(40), "fps": 10}
    with pytest.raises(RequestError, match="do_image_splitting is not supported"):
        llm.chat(user({**part, "do_image_splitting": False}))
    with pytest.raises(RequestError, match=r"lower num_frames or fps\.$"):
        llm.chat(user(part))


def test_a_familys_own_maximum_is_noted(tiny_smolvlm):
    llm = LLM(tiny_smolvlm, hf_overrides={"max_position_embeddings": 4096})
    [video] = llm.chat(user({"video": counter_clip(100), "fps": 10}), greedy(1))[0].media
    assert (len(video.frame_times), "at most 64 frames" in video.notes[0]) == (64, True)


def test_values_of_the_wrong_kind_are_refused_by_name(tiny_smolvlm):
    llm = LLM(tiny_smolvlm)
    embeds = {"image_embeds": torch.ones(32, 48), "image_grid_thw": [[1, 4, 4], [1, None]]}
    for name, call in {
        "num_frames": lambda: llm.chat(user({"image": noise(), "num_frames": 2})),
        "drop_oldest_media": lambda: llm.generate("x", drop_oldest_media="no"),
        "prompt must": lambda: llm.generate({"prompt": np.arange(3)}),
        "choice": lambda: llm.generate("x", greedy(structured_outputs={"choice": np.array(["a", "b"])})),
        "image_grid_thw": lambda: llm.generate({"multi_modal_data": {"image": embeds}}),
        "token_ids": lambda: llm.get_tokenizer().convert_ids_to_tokens(-1),
    }.items():
        with pytest.raises(RequestError, match=name):
            call()
    assert llm.get_tokenizer().decode(torch.tensor(70)) == llm.get_tokenizer().convert_ids_to_tokens(
        np.int64(70)
    )
