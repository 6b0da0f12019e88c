"""Qwen3.5, experts, Gemma 4, GLM-OCR and MiniCPM-V 4.6 against transformers, however they are scheduled."""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from foveal import LLM, ConfigError, RequestError
from foveal.cli.commands import cli
from foveal.ops import torch_delta
from tests.support.engines import add, ledger, mean_kl, noise, recorded_logits, runner_of, user
from tests.support.families import MARKERS, NAMES, PUBLISHED, reference, save_family
from tests.support.qwen import frames, raw_prompt, run, text_only, timed

STORY = "The river runs under the bridge, past the market and into the sea. " * 3


def prompts(name):
    image, video = MARKERS[name]
    own = {
        "text": raw_prompt(STORY),
        "image": raw_prompt(f"Look.{image}Describe it.", [noise(200, 130)]),
        "images": raw_prompt(f"{image}{image} and {image}?", [noise(seed=1), noise(9, 140), noise(seed=1)]),
    }
    if video:
        clips = [timed(frames(3), 0.02), timed(frames(2, 130, 150), 2)]
        own["videos"] = raw_prompt(f"{video}, {image}, {video}.", [noise(70, 100)], clips)
    if name == "minicpmv":
        own["4x"] = raw_prompt(f"{image}?", [noise(170, 170)], downsample_mode="4x", use_image_id=False)
    if name.startswith("gemma"):
        own["strip"] = raw_prompt(f"{image}?", [noise(900, 5)], max_soft_tokens=140)
    return own


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(
        lambda name, published=False: save_family(
            tmp_path_factory.mktemp("family"), name, published=published
        )
    )


@pytest.fixture(scope="module")
def engine(folder_of):
    """Gives an engine for each family and set of options, with empty caches."""
    load = cache(lambda name, **options: LLM(folder_of(name), max_model_len=1024, **options))

    def cold(name, **options):
        llm = load(name, **options)
        llm.reset_prefix_cache()
        return llm

    return cold


def assert_equals_reference(folder, prompt, output, logits):
    token_ids, expected = reference(folder, prompt, output.outputs[0].token_ids)
    assert output.prompt_token_ids == token_ids
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    return expected


def assert_both_paths_match(folder, exact, native, prompt):
    output, logits, _ = run(exact, prompt)
    expected = assert_equals_reference(folder, prompt, output, logits)
    with recorded_logits(forced=output.outputs[0].token_ids) as rows:
        native.generate(prompt, text_only(len(logits)))
    assert mean_kl(expected, torch.stack(rows)) < 1e-4


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in NAMES for case in prompts(name)])
def test_equals_transformers(folder_of, engine, name, case):
    assert_both_paths_match(folder_of(name), engine(name, dtype="float32"), engine(name), prompts(name)[case])


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_config_and_template(folder_of, name):
    folder, (image, video) = folder_of(name, published=True), MARKERS[name]
    exact, native = (LLM(folder, max_model_len=1024, dtype=dtype) for dtype in ("float32", "auto"))
    clips = [timed(frames(2), 1)] if video else []
    prompt = raw_prompt(f"{image}{STORY * 3}{video or ''}{image}?", [noise(), noise(60, 140)], clips)
    assert_both_paths_match(folder, exact, native, prompt)
    assert_verifies(folder, "--dtype=float32")


def assert_verifies(folder, *flags):
    result = CliRunner().invoke(
        cli, ["verify", str(folder), "--max-model-len=1024", *flags], catch_exceptions=False
    )
    assert (result.exit_code, "vision features" in result.output) == (0, True), result.output


@pytest.mark.parametrize("name", NAMES)
def test_verify_covers_it(folder_of, name):
    assert_verifies(folder_of(name))


@pytest.mark.parametrize("name", NAMES)
def test_chunks_change_nothing(folder_of, engine, name, monkeypatch):
    prompt = prompts(name)["images"]
    whole = run(engine(name), prompt)[1]
    for dtype, sizes in (("auto", (1, 7, 37)), ("float32", (23,))):
        options = {"dtype": dtype} if dtype == "float32" else {}
        scheduler = engine(name, **options)._engine._core.scheduler
        for size in sizes:
            monkeypatch.setattr(scheduler, "_budgets", replace(scheduler._budgets, tokens=size))
            output, logits, _ = run(engine(name, **options), prompt)
            if dtype == "auto":
                assert torch.equal(logits, whole), size
            else:
                assert_equals_reference(folder_of(name), prompt, output, logits)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_question_goes_on_from_inside_the_image(folder_of, engine, name):
    image = noise(224, 224)
    first, second = (raw_prompt(f"A{MARKERS[name][0]}{text}", [image]) for text in ("Why?", "Who is that?"))
    cold = run(engine(name), second)[1]
    for llm in (engine(name), engine(name, dtype="float32")):
        llm.generate(first, text_only(4))
        output, logits, _ = run(llm, second)
        assert any(start < output.num_cached_tokens < end for start, end in output.media[0].spans)
        assert len(output.prompt_token_ids) - output.num_cached_tokens < 32
        if runner_of(llm).backend.name == "torch":
            assert_equals_reference(folder_of(name), second, output, logits)
        else:
            assert torch.equal(logits, cold)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("upset", ["pre-empted", "evicted", "dropped step"])
def test_work_that_is_done_again_gives_the_same(folder_of, engine, name, upset):
    prompt = prompts(name)["image"]
    for llm in (engine(name), engine(name, dtype="float32")):
        _, cold, _ = run(llm, prompt, 8)
        llm.reset_prefix_cache()
        core, request = llm._engine._core, add(llm, prompt, text_only(8))
        while request.detokenizers[0].num_tokens < 3:
            core.step()
        done = request.detokenizers[0].num_tokens
        if upset == "dropped step":
            assert core._execute(core.scheduler.schedule()).result().samples
        else:
            core.scheduler._preempt(request.sequences[0])
        if upset == "evicted":
            llm.reset_prefix_cache()
        with recorded_logits() as rows:
            while core.is_busy:
                core.step()
        if runner_of(llm).backend.name == "torch":
            expected = reference(folder_of(name), prompt, request.take().outputs[0].token_ids)[1]
            torch.testing.assert_close(torch.stack(rows), expected[done:], atol=1e-4, rtol=0)
        else:
            assert torch.equal(torch.stack(rows), cold[done:])
        assert ledger(llm) == (0, 0, 0)


def test_the_comparison_fails_with_a_wrong_head_mapping(folder_of, engine):
    def cyclic(tensor, repeats, dim):
        return torch.cat([tensor] * repeats, dim)

    prompt, llm = prompts("qwen3.5")["text"], engine("qwen3.5", dtype="float32")
    with mock.patch.object(torch.Tensor, "repeat_interleave", cyclic):
        output, logits, _ = run(llm, prompt)
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_reference(folder_of("qwen3.5"), prompt, output, logits)


def test_the_comparison_fails_with_a_lost_convolution_state(folder_of, engine):
    def forgetful(x, start, slots, states, rule, advance=torch_delta.advance):
        states[slots.source, -rule.shape.channels :] = 0
        return advance(x, start, slots, states, rule)

    prompt = prompts("qwen3.5")["text"]
    with mock.patch.object(torch_delta, "advance", forgetful):
        output, logits, _ = run(engine("qwen3.5", dtype="float32"), prompt)
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_reference(folder_of("qwen3.5"), prompt, output, logits)


@pytest.mark.parametrize("window", [23, 25])
def test_the_comparison_fails_with_a_window_that_is_off_by_one(folder_of, window):
    prompt, folder = prompts("gemma-e")["text"], folder_of("gemma-e")
    output, logits, _ = run(LLM(folder, max_model_len=1024, hf_overrides={"sliding_window": window}), prompt)
    assert mean_kl(reference(folder, prompt, output.outputs[0].token_ids)[1], logits) > 1e-4


@pytest.mark.parametrize("layout", ["fused", "swapped", "apart"])
def test_experts_load_from_each_layout(engine, tmp_path, layout):
    file = save_family(tmp_path, "qwen3-vl-moe") / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        prefix = name.removesuffix("down_proj")
        gate_up, down = tensors.pop(prefix + "gate_up_proj"), tensors.pop(name)
        if down.shape[1] == 24:  # the width is twice that, so only this tensor shows the order
            gate_up, down = gate_up.mT, down.mT
        if layout == "apart":
            parts = {"gate": gate_up[:, :24], "up": gate_up[:, 24:], "down": down}
            tensors |= {
                f"{prefix}{i}.{n}_proj.weight": part[i] for n, part in parts.items() for i in range(8)
            }
        else:
            pair = (gate_up, down) if layout == "fused" else (gate_up.mT, down.mT)
            tensors |= zip((prefix + "gate_up_proj", name), pair, strict=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file)
    prompt = prompts("qwen3-vl-moe")["text"]
    assert torch.equal(
        run(LLM(tmp_path, max_model_len=1024), prompt)[1], run(engine("qwen3-vl-moe"), prompt)[1]
    )


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma-e"])
@pytest.mark.parametrize("quantization", ["int8", "w8a8"])
def test_eight_bits_stay_near(engine, name, quantization):
    prompt = prompts(name)["image"]
    expected = run(engine(name), prompt, 1)[1]
    assert 0 < mean_kl(expected, run(engine(name, quantization=quantization), prompt, 1)[1]) < 0.05


def test_what_gemma_cannot_do_is_refused_by_name(engine):
    with pytest.raises(RequestError, match="Audio is not supported"):
        engine("gemma-e").chat(user({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}))
    with pytest.raises(RequestError, match="max_soft_tokens must be one of 70, 140"):
        engine("gemma-e").chat(user(noise()), mm_processor_kwargs={"max_soft_tokens": 100})


def test_a_cache_too_small_for_recurrent_states_is_refused(folder_of):
    with pytest.raises(ConfigError, match=r"kv_cache_memory_bytes leaves .* recurrent states"):
        LLM(folder_of("qwen3.5"), kv_cache_memory_bytes=100_000)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-vl-moe", "gemma-e"])
def test_a_decoder_that_was_saved_alone(folder_of, tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(source := folder_of(name)).text_config
    if name == "qwen3-vl-moe":
        config = transformers.Qwen3MoeConfig(**config.to_dict() | {"norm_topk_prob": True})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source)
    model.model.load_state_dict(whole.model.language_model.state_dict())
    model.save_pretrained(tmp_path)
    output, logits, _ = run(LLM(tmp_path, tokenizer=source, dtype="float32", max_model_len=1024), STORY)
    token_ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]])
    torch.testing.assert_close(logits, model(token_ids).logits[0, -len(logits) :], atol=1e-4, rtol=0)
