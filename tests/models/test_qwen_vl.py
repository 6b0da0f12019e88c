"""The three generations against transformers, and against themselves however they are scheduled."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

from foveal import LLM
from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.models.qwen_vl.config import TowerConfig, decoder_config
from foveal.models.registry import family_of
from foveal.ops.selection import select_backend
from foveal.worker.loading import load_model
from tests.support.engines import bits, greedy, ledger, mean_kl, noise, page_bytes, recorded_logits, user
from tests.support.qwen import (
    GENERATIONS,
    IMAGE,
    VIDEO,
    Reference,
    frames,
    raw_prompt,
    reference_processor,
    run,
    save_qwen_vl,
    text_only,
    timed,
)
from tests.support.shared import shared_file

SMALL = {"size": {"shortest_edge": 3136, "longest_edge": 40000}}
PROMPTS = {
    "text": raw_prompt("What is a bridge?"),
    "wide": raw_prompt(f"{IMAGE}Describe it.", [noise(161, 84)]),
    "tall, shrunk": raw_prompt(f"Look.{IMAGE}", [noise(150, 420)], **SMALL),
    "enlarged": raw_prompt(f"a{IMAGE}b", [noise(5, 7)], min_pixels=9000, max_pixels=20000),
    "three images": raw_prompt(
        f"{IMAGE}{IMAGE} and {IMAGE}?", [noise(seed=1), noise(60, 140), noise(seed=1)], **SMALL
    ),
    **{
        f"video at {fps} fps": raw_prompt(f"See.{VIDEO}What moves?", videos=[timed(frames(8), fps)])
        for fps in (0.5, 2, 3, 4)
    },
    "odd frames, resized": raw_prompt(f"See: {VIDEO}", videos=[timed(frames(5, 100, 150), 0.7)], **SMALL),
    "bare pad": raw_prompt("See.<|video_pad|>Well?", videos=[timed(frames(4), 2)]),
    "an hour": raw_prompt(f"{VIDEO}When?", videos=[timed(frames(8), 8 / 3600)]),
    "videos around an image": raw_prompt(
        f"{VIDEO}, {IMAGE}, {VIDEO}.",
        [noise(70, 100)],
        [timed(frames(4), 0.25), timed(frames(6, 56, 112), 6)],
        **SMALL,
    ),
}
MIXED = PROMPTS["videos around an image"]


@pytest.fixture(scope="module", params=GENERATIONS)
def generation(request):
    return request.param


@pytest.fixture(scope="module")
def folder(generation, tmp_path_factory):
    return save_qwen_vl(tmp_path_factory.mktemp("qwen"), generation)


@pytest.fixture(scope="module")
def engine(folder):
    """Gives an engine for each set of options, with empty caches."""
    load = cache(lambda **options: LLM(folder, **options))

    def cold(**options):
        llm = load(**options)
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        return llm

    return cold


def assert_equals_reference(folder, prompt, output, logits):
    reference = Reference(folder, prompt)
    assert output.prompt_token_ids == reference.token_ids
    torch.testing.assert_close(logits, reference.logits(output.outputs[0].token_ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", PROMPTS)
def test_equals_transformers(folder, engine, name):
    prompt = PROMPTS[name]
    reference = Reference(folder, prompt)
    output, logits, positions = run(engine(dtype="float32"), prompt)
    assert_equals_reference(folder, prompt, output, logits)
    assert np.array_equal(positions, reference.positions())
    patch = reference_processor(folder).image_processor.patch_size
    for modality in ("image", "video"):
        reports = [report for report in output.media if report.modality == modality]
        grids = [[len(r.spans), r.size[1] // patch, r.size[0] // patch] for r in reports]
        assert grids == reference.inputs.get(f"{modality}_grid_thw", torch.empty(0)).tolist()

    output, logits, _ = run(engine(), prompt)
    assert mean_kl(reference.logits(output.outputs[0].token_ids), logits) < 1e-4


def test_the_native_path_stays_close_with_outlier_channels(generation, tmp_path):
    folder = save_qwen_vl(tmp_path, generation, outliers=True)
    output, logits, _ = run(LLM(folder), MIXED, 16)
    assert mean_kl(Reference(folder, MIXED).logits(output.outputs[0].token_ids), logits) < 1e-4


@pytest.mark.parametrize("chunk", [1, 5, 16, 37])
def test_chunks_change_nothing(folder, engine, chunk):
    output, logits, _ = run(engine(dtype="float32", max_num_batched_tokens=chunk), MIXED)
    assert_equals_reference(folder, MIXED, output, logits)
    assert torch.equal(run(engine(max_num_batched_tokens=chunk), MIXED)[1], run(engine(), MIXED)[1])


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_hit_that_ends_inside_an_image_beside_a_text_neighbour(folder, engine, dtype):
    image, neighbour = noise(168, 168), PROMPTS["text"]
    first, second = (raw_prompt(f"A{IMAGE}{question}", [image], **SMALL) for question in ("Why?", "Who?"))
    _, cold, _ = run(engine(dtype=dtype), second)
    _, alone, _ = run(engine(dtype=dtype), neighbour)
    llm = engine(dtype=dtype)
    llm.generate(first, text_only(4))
    with recorded_logits() as rows:
        beside, output = llm.generate([neighbour, second], text_only(4))
    [(start, end)] = output.media[0].spans
    assert start < output.num_cached_tokens < end
    assert output.media[0].cached == (True,)
    if dtype == "auto":
        assert torch.equal(torch.stack(rows[::2]), alone)
        assert torch.equal(torch.stack(rows[1::2]), cold)
    else:
        assert_equals_reference(folder, neighbour, beside, torch.stack(rows[::2]))
        assert_equals_reference(folder, second, output, torch.stack(rows[1::2]))


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_preemption_changes_nothing(generation, folder, engine, dtype):
    prompts = [
        raw_prompt(f"{VIDEO}and{IMAGE}", [noise(140, 60, seed)], [timed(frames(2, seed=seed), 0.1)], **SMALL)
        for seed in (0, 5)
    ]
    roomy = [engine(dtype=dtype).generate(prompt, text_only(40))[0] for prompt in prompts]
    pages = 2 * -(-(len(roomy[0].prompt_token_ids) + 3) // 16)  # both start, but cannot both finish
    llm = LLM(folder, dtype=dtype, kv_cache_memory_bytes=pages * page_bytes(engine(dtype=dtype)))
    with recorded_logits() as rows:
        outputs = llm.generate(prompts, text_only(40))
    assert outputs[1].metrics.num_preemptions > 0
    assert ledger(llm) == (0, 0, 0)
    if dtype == "auto":
        assert list(map(bits, outputs)) == list(map(bits, roomy))
    else:  # the last rows are those of the second prompt, after it was taken up again
        expected = Reference(folder, prompts[1]).logits(outputs[1].outputs[0].token_ids)
        torch.testing.assert_close(torch.stack(rows[-8:]), expected[-8:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_units_rows_do_not_depend_on_its_company(generation, folder, dtype):
    checkpoint, side = SafetensorsCheckpoint(str(folder)), 32 if generation == "3" else 28
    model, _ = load_model(checkpoint, family_of(checkpoint), select_backend("cpu", dtype))
    units = [
        Unit.of(frames(count, columns * side, rows * side), rows * columns, 4 * rows * columns)
        for count, rows, columns in ((1, 3, 5), (2, 1, 1), (2, 4, 2))
    ]
    together, apart = model.encode(units), torch.cat([model.encode([unit]) for unit in units])
    if dtype == "auto":
        assert torch.equal(together, apart)
    else:  # PyTorch's matmuls choose their order of summing by the number of rows
        torch.testing.assert_close(together, apart)


def test_the_same_frames_at_another_rate_are_not_encoded_again(generation, engine):
    llm = engine()
    _, slow, _ = run(llm, PROMPTS["video at 0.5 fps"])
    output, fast, _ = run(llm, PROMPTS["video at 4 fps"])
    assert output.media[0].num_encoded_units == 0
    assert torch.equal(fast, run(engine(), PROMPTS["video at 4 fps"])[1])
    assert torch.equal(slow, fast) == (generation == "2")  # which alone knows no clock


def test_a_list_of_rates_goes_with_frames_that_have_no_metadata(engine):
    videos = MIXED["multi_modal_data"]["video"]
    tensors = [torch.from_numpy(pixels).permute(0, 3, 1, 2).float() for pixels, _ in videos]
    options = {"fps": [0.25, 6], "do_sample_frames": False, **SMALL}
    prompt = raw_prompt(MIXED["prompt"], MIXED["multi_modal_data"]["image"], tensors, **options)
    assert torch.equal(run(engine(), prompt)[1], run(engine(), MIXED)[1])


def test_chat_equals_transformers_and_typed_pads_stay_text(folder, engine):
    image, video = noise(), timed(frames(4), 2)
    messages = user("One.", {"type": "video", "video": video}, "Two.", image)
    text = reference_processor(folder).apply_chat_template(messages, add_generation_prompt=True)
    expected = Reference(folder, raw_prompt(text, [image], [video])).token_ids
    assert engine().chat(messages, greedy(1))[0].prompt_token_ids == expected

    blind = "{% for message in messages %}{{ message.content + '' }}{% endfor %}"
    [output] = engine().chat(user(image, VIDEO), greedy(1), chat_template=blind)
    assert output.prompt.startswith(IMAGE)
    tokenizer = reference_processor(folder).tokenizer
    assert tokenizer.convert_tokens_to_ids("<|video_pad|>") not in output.prompt_token_ids


@pytest.mark.parametrize("generation", ["2.5"], indirect=True)
@pytest.mark.parametrize(
    ("rate", "times"),
    [
        ("video at 0.5 fps", [0, 8, 16, 24]),
        ("video at 2 fps", [0, 2, 4, 6]),
        ("video at 3 fps", [0, 1, 2, 4]),
        ("video at 4 fps", [0, 1, 2, 3]),
        ("an hour", [0, 1800, 3600, 5400]),  # the model has 1,024 positions
    ],
)
def test_positions_in_time_follow_the_clock(engine, rate, times):
    output, _, positions = run(engine(), PROMPTS[rate])
    spans = output.media[0].spans
    origin = spans[0][0]
    assert [positions[0, start] - origin for start, _ in spans] == times
    assert positions[:, spans[-1][1]].tolist() == [origin + times[-1] + 1] * 3


def test_tied_embeddings_under_the_names_that_transformers_has_in_memory(generation, folder, tmp_path):
    renamed = save_qwen_vl(tmp_path, generation, tied=True, published_names=False)
    published, in_memory = (set(safe_open(f / "model.safetensors", "pt").keys()) for f in (folder, renamed))
    assert ("model.norm.weight" in published) == (generation != "3")
    assert "model.language_model.norm.weight" in in_memory
    assert "lm_head.weight" not in in_memory
    assert_equals_reference(renamed, MIXED, *run(LLM(renamed, dtype="float32"), MIXED)[:2])


@pytest.mark.parametrize("generation", ["2", "2.5"], indirect=True)
def test_a_flat_config_and_an_older_processor_file(folder, tmp_path):
    older = shutil.copytree(folder, tmp_path / "older")
    config = json.loads((older / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    flat = text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (older / "config.json").write_text(json.dumps(flat))
    (older / "processor_config.json").unlink()
    settings = {"min_pixels": 8000, "max_pixels": 9000, "image_processor_type": "Qwen2VLImageProcessor"}
    (older / "preprocessor_config.json").write_text(json.dumps(settings))
    prompt = MIXED | {"mm_processor_kwargs": {}}
    assert_equals_reference(older, prompt, *run(LLM(older, dtype="float32"), prompt)[:2])


def test_fields_left_out_take_the_reference_defaults(generation):
    name = {"2": "Qwen2VL", "2.5": "Qwen2_5_VL", "3": "Qwen3VL"}[generation]
    spelt_out = getattr(transformers, f"{name}Config")().to_dict()
    assert TowerConfig.parse(generation, {}) == TowerConfig.parse(generation, spelt_out)
    assert repr(decoder_config(generation, {})) == repr(decoder_config(generation, spelt_out))


@pytest.mark.parametrize(
    ("name", "text", "tower", "axes"),
    [
        ("2-VL-2B", (1536, 28, 12, 2, 128), (1280, 5120, 1536, 32, 14, 0, 0, 0, ()), [16, 24, 24]),
        ("2.5-VL-3B", (2048, 36, 16, 2, 128), (1280, 3420, 2048, 32, 14, 4, 28, 2, ()), [16, 24, 24]),
        ("3-VL-2B", (2048, 28, 16, 8, 128), (1024, 4096, 2048, 24, 16, 0, 0, 0, (5, 11, 17)), [24, 20, 20]),
    ],
)
def test_the_published_configs_parse_to_their_sizes(name, text, tower, axes):
    checkpoint = SafetensorsCheckpoint(str(shared_file(f"checkpoints/Qwen{name}-Instruct")))
    generation = family_of(checkpoint).processor(checkpoint).generation
    decoder, t = (
        decoder_config(generation, checkpoint.config),
        TowerConfig.parse(generation, checkpoint.config),
    )
    heads = decoder.heads
    assert (decoder.width, decoder.depth, heads.query, heads.key_value, heads.dim) == text
    assert (decoder.tied, decoder.rotary.axes.bincount().tolist()) == (True, axes)
    assert decoder.rotary.frequencies[32] == pytest.approx((5e6 if generation == "3" else 1e6) ** -0.5)
    assert (t.width, t.inner_width, t.output_width, t.depth, t.patch_size) == tower[:5]
    assert (t.window, len(t.windowed_blocks), t.positions_per_second, t.deepstack_blocks) == tower[5:]


@pytest.mark.parametrize(
    ("generation", "overrides", "cause"),
    [
        ("2", {"vision_config": {"temporal_patch_size": 4}}, "temporal_patch_size=4"),
        ("2", {"vision_config": {"patch_size": 16}}, "patch_size is 14, but the tower's is 16"),
        ("2.5", {"text_config": {"rope_parameters": {"mrope_section": [1, 1, 1]}}}, "mrope_section"),
        ("2.5", {"vision_config": {"out_hidden_size": 64}}, "64 values a token"),
        ("3", {"vision_config": {"deepstack_visual_indexes": [0, 7]}}, "deepstack_visual_indexes"),
        ("3", {"vision_config": {"deepstack_visual_indexes": [0]}}, "no place for .*deepstack_merger_list.1"),
    ],
    indirect=["generation"],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        LLM(folder, hf_overrides=overrides)
