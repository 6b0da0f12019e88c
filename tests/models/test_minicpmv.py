import copy
import json
import re
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import LLM
from foveal.errors import CheckpointError, MediaError, RequestError
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.models.minicpmv.model import buckets
from foveal.models.registry import family_of
from foveal.ops.cpu_backend import instruction_sets
from foveal.ops.selection import select_backend
from foveal.worker.loading import load_model
from tests.support.engines import bits, greedy, mean_kl, noise, recorded_logits, user
from tests.support.media_fixtures import counter_clip
from tests.support.minicpmv import QUERIES, prompt_of, save_minicpmv, with_outliers

IMAGE, VIDEO = "(<image>./</image>)", "(<video>./</video>)"
FRAMES = [noise(70, 30, seed) for seed in range(2)]
CONVERSATIONS = {
    "text": user("What is a bridge?"),
    "enlarged": user(noise(5, 9), "Describe it."),
    "sliced, after text": user("Look.", noise(90, 62)),
    "two images and a video": user(noise(30, 75), noise(20, 20), {"type": "video", "video": FRAMES}, "Well?"),
}
needs_kernels = pytest.mark.skipif(not instruction_sets(), reason="the native kernels do not run here")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minicpmv")
    return folder, save_minicpmv(folder)


@pytest.fixture(scope="module")
def folder(saved):
    return saved[0]


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


def logits_beside(oracle, llm, messages):
    with recorded_logits() as rows:
        [output] = llm.chat(messages, greedy())
    ids = output.prompt_token_ids + output.outputs[0].token_ids[:-1]
    return oracle.logits(ids, prompt_of(llm, messages).spans)[-len(rows) :], torch.stack(rows)


def laid_out(llm, *parts):
    """The user's turn, with # for each run of pads."""
    text = llm._engine._planner.tokenizer.decode(prompt_of(llm, user(*parts)).token_ids, skip_control=False)
    return text.replace("<unk>" * QUERIES, "#").removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_equals_the_composed_oracle(saved, llm, name):
    folder, oracle = saved
    expected, logits = logits_beside(oracle, LLM(folder, dtype="float32"), CONVERSATIONS[name])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert mean_kl(*logits_beside(oracle, llm, CONVERSATIONS[name])) < 1e-4


def test_native_path_with_outlier_channels(saved, tmp_path):
    oracle, planted = copy.deepcopy(saved[1]), with_outliers(saved[0], tmp_path)
    oracle.load_state_dict(load_file(planted / "model.safetensors"))
    assert mean_kl(*logits_beside(oracle, LLM(planted), CONVERSATIONS["two images and a video"])) < 1e-4


def test_a_tower_as_wide_as_the_decoder_has_no_projection(tmp_path):
    oracle = save_minicpmv(tmp_path, tower_width=256)
    expected, logits = logits_beside(oracle, LLM(tmp_path, dtype="float32"), CONVERSATIONS["enlarged"])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("still_saved", [True, False])
def test_drop_vision_last_layer(saved, tmp_path, still_saved):
    folder, oracle = shutil.copytree(saved[0], tmp_path / "model"), copy.deepcopy(saved[1])
    del oracle.vpm.encoder.layers[-1]
    if not still_saved:
        save_file(oracle.state_dict(), folder / "model.safetensors")
    llm = LLM(folder, dtype="float32", hf_overrides={"drop_vision_last_layer": True})
    expected, logits = logits_beside(oracle, llm, CONVERSATIONS["enlarged"])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_position_buckets_slip_where_the_originals_do():
    slipping = [n for n in range(1, 101) if buckets(n, 70).tolist() != [70 * i // n for i in range(n)]]
    assert slipping == [25, 49, 50, 55, 58, 77, 82, 86, 94, 98, 100]


@needs_kernels
def test_a_slice_is_encoded_alike_in_any_company(folder, llm):
    checkpoint = SafetensorsCheckpoint(str(folder))
    model, _ = load_model(checkpoint, family_of(checkpoint), select_backend("cpu", "auto"))
    units = [span.unit for span in prompt_of(llm, CONVERSATIONS["two images and a video"]).spans]
    assert len({unit.cost for unit in units}) > 1
    assert torch.equal(model.encode(units), torch.cat([model.encode([unit]) for unit in units]))


@needs_kernels
def test_chunks_batches_and_caches_change_no_bit(folder):
    conversations = list(CONVERSATIONS.values())
    plain = LLM(folder, enable_prefix_caching=False, mm_processor_cache_gb=0)
    expected = [bits(plain.chat(messages, greedy())[0]) for messages in conversations]
    for budget in (5, 1024):
        llm = LLM(folder, max_num_batched_tokens=budget)
        first, repeated = llm.chat(conversations, greedy()), llm.chat(conversations, greedy())
        llm.reset_prefix_cache()
        from_units = llm.chat(conversations, greedy())
        assert repeated[-1].num_cached_tokens > 0
        assert from_units[-1].num_cached_tokens == from_units[-1].media[0].num_encoded_units == 0
        for outputs in (first, repeated, from_units):
            assert list(map(bits, outputs)) == expected


def test_prompt_layout_and_options(llm):
    overview, row = "<image>#</image>", "<slice>#</slice>" * 2
    square = {"type": "image", "image": noise(64, 64)}
    assert laid_out(llm, noise(8, 8), "or", square) == (
        f"<image_id>0</image_id>{overview}\nor\n<image_id>1</image_id>{overview}{row}\n{row}"
    )
    assert laid_out(llm, square | {"max_slice_nums": 1, "use_image_id": False}) == overview
    assert laid_out(llm, square | {"detail": "low"}) == f"<image_id>0</image_id>{overview}"
    video = {"type": "video", "video": FRAMES}
    assert laid_out(llm, video) == f"{overview}{row}\n{overview}{row}"
    assert laid_out(llm, video | {"max_slice_nums": 1, "use_image_id": True}) == (
        f"<image_id>0</image_id>{overview}\n<image_id>1</image_id>{overview}"
    )


def test_slices_show_the_boxes_that_are_reported(llm):
    shades = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    messages = user(PIL.Image.fromarray(shades.repeat(32, 0).repeat(32, 1)).convert("RGB"))
    [report] = llm.chat(messages, greedy(1))[0].media
    assert (report.size, len(report.boxes), report.boxes[0]) == ((96, 64), 7, (0, 0, 1, 1))
    for span, (left, top, *_) in zip(prompt_of(llm, messages).spans[1:], report.boxes[1:], strict=True):
        assert (span.unit.pixels == shades[round(top * 2), round(left * 3)]).all()


def test_pixels_are_resized_across_and_then_down(llm):
    image, bicubic = noise(32, 20), PIL.Image.Resampling.BICUBIC
    [span] = prompt_of(llm, user(image)).spans
    across_first = image.resize((40, 20), bicubic).resize((40, 24), bicubic)
    assert np.array_equal(span.unit.pixels[0], across_first)
    assert not np.array_equal(across_first, image.resize((32, 24), bicubic).resize((40, 24), bicubic))


@pytest.mark.parametrize(
    ("frames", "fps", "options", "times"),
    [
        (32, 10, {}, [0, 1, 2, 3]),
        (30, 10, {"fps": 2}, [0, 0.5, 1, 1.5, 2, 2.5]),
        (60, 10, {"num_frames": 2}, [1, 4]),
        (256, 2, {}, list(range(1, 128, 2))),
    ],
)
def test_frames_are_taken_each_second_and_thinned_to_64(llm, frames, fps, options, times):
    video = {"type": "video", "video": counter_clip(frames, fps=fps), "max_slice_nums": 1} | options
    assert llm.chat(user(video), greedy(1))[0].media[0].frame_times == pytest.approx(times)


def test_raw_prompts_take_the_markers(llm):
    prompt = f"<|im_start|>user\n{IMAGE}\n{VIDEO}\nWell?<|im_end|>\n<|im_start|>assistant\n"
    [raw] = llm.generate(
        {"prompt": prompt, "multi_modal_data": {"image": noise(), "video": FRAMES}}, greedy()
    )
    [chat] = llm.chat(user(noise(), {"type": "video", "video": FRAMES}, "Well?"), greedy())
    assert [item.modality for item in raw.media] == ["image", "video"]
    assert raw.prompt_token_ids == chat.prompt_token_ids
    assert raw.outputs[0].token_ids == chat.outputs[0].token_ids


@pytest.mark.parametrize(
    "typed", [IMAGE, VIDEO, "<slice><unk></slice>", "<image_id>7</image_id><|endoftext|>"]
)
def test_typed_markers_and_control_tokens_stay_text(llm, typed):
    def controls(text):
        token_ids = prompt_of(llm, user(noise(), text)).token_ids
        return list(filter(llm._engine._planner.tokenizer.is_control, token_ids))

    assert controls(typed) == controls("plain")
    assert laid_out(llm, noise(), typed).endswith(f"\n{typed}")


@pytest.mark.parametrize("token", ["<|im_end|>", "<|endoftext|>"])
def test_either_stop_token_ends_an_answer(llm, token):
    bias = {llm._engine._planner.tokenizer.id_of(token): 100}
    [answer] = llm.chat(user("Hello"), greedy(ignore_eos=False, logit_bias=bias))[0].outputs
    assert (answer.finish_reason, len(answer.token_ids)) == ("stop", 1)


@pytest.mark.parametrize("options", [{"max_slice_nums": 0}, {"max_slice_nums": 2.5}, {"use_image_id": "no"}])
def test_a_wrong_option_is_refused_by_name(llm, options):
    with pytest.raises(RequestError, match=f"{next(iter(options))} must be"):
        llm.chat(user(noise()), greedy(), mm_processor_kwargs=options)


def test_a_hairline_is_refused_before_it_is_decoded(tmp_path, folder):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"scale_resolution": 128}))
    with pytest.raises(MediaError, match="1x1000000 it is too thin"):
        LLM(tmp_path).chat(user(PIL.Image.new("L", (1, 1_000_000))), greedy())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 2.5}, "is MiniCPM-V 2.5. Only 2.6"),
        ({"version": "4.0"}, "is MiniCPM-V 4.0. Only 2.6"),
        ({"version": None}, "is MiniCPM-V (no version stated)"),
        ({"slice_mode": False}, "slice_mode=false is not supported"),
        ({"vision_config": None}, "has no vision_config"),
        ({"vision_config": {"num_hidden_layers": 1}}, "no place for the tensors vpm.encoder.layers.1."),
    ],
)
def test_other_checkpoints_are_refused_by_name(folder, overrides, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        LLM(folder, hf_overrides=overrides)


@pytest.mark.parametrize("setting", [{"patch_size": 14}, {"image_feature_size": 64}, {"im_start": "<img>"}])
def test_processor_settings_that_do_not_fit_are_refused_by_name(folder, tmp_path, setting):
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(setting))
    with pytest.raises(CheckpointError, match=f"processor setting {next(iter(setting))}"):
        LLM(tmp_path)
