"""The published checkpoints, end to end."""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers

from foveal import LLM, PoolingParams
from tests.support.engines import bits, greedy, mean_kl, page_bytes, recorded_logits, user
from tests.support.shared import shared_file
from tests.support.threads import threads

pytestmark = pytest.mark.real_weights

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNSPLIT = {"do_image_splitting": False}
CASES = [
    pytest.param("photo", marks=pytest.mark.slow),
    pytest.param("scan", marks=pytest.mark.slow),
    "screenshot",
    "unsplit",
    "two-images",
    "two-turns",
    "text",
    pytest.param("smolvlm2-photo", marks=pytest.mark.slow),
    pytest.param("smolvlm2-video", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def load():
    return lru_cache(LLM)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "sample.png"
    subprocess.run([sys.executable, Path(__file__).parents[1] / "examples/draw_sample.py", path], check=True)
    return PIL.Image.open(path).convert("RGB")


@pytest.mark.parametrize("name", CASES)
def test_recorded_answers_from_the_files_bytes(load, name):
    lines = shared_file("reference/smolvlm.jsonl").read_text().splitlines()
    case = next(case for case in map(json.loads, lines) if case["name"] == name)
    parts = [part for message in case["messages"] for part in message["content"] if "path" in part]
    recorded = [dict(part) for part in parts]
    for part in parts:
        for key in part.keys() - {"type", "path"}:
            del part[key]
        part["path"] = shared_file(part["path"])
        if name == "screenshot":  # recorded with its alpha dropped, where a viewer shows the background
            part["image"] = PIL.Image.open(part.pop("path")).convert("RGB")

    with recorded_logits(forced=case["token_ids"]) as rows:
        [output] = load(case["model"]).chat(
            case["messages"], greedy(len(case["token_ids"])), mm_processor_kwargs=case["mm_processor_kwargs"]
        )
    assert output.prompt_token_ids == case["prompt_token_ids"]
    for logits, likeliest in zip(rows, case["top_logprobs"], strict=True):
        ids, expected = zip(*likeliest, strict=True)
        assert logits.log_softmax(0)[list(ids)].tolist() == pytest.approx(expected, abs=0.08)
    for item, part in zip(output.media, recorded, strict=True):
        assert [round(time * part["fps"]) for time in item.frame_times] == part.get("frames_indices", [])


@pytest.fixture(scope="module")
def oracle():
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoProcessor.from_pretrained(SMOLVLM)


def test_mean_kl_from_float32_on_identical_pixels(load, oracle, sample):
    model, processor = oracle
    fractal = PIL.Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 40).convert("RGB")
    ours, theirs = [], []
    for image in (sample, fractal):
        with recorded_logits() as rows:
            [output] = load(SMOLVLM).chat(
                user(image, "Describe this image."), greedy(64), mm_processor_kwargs=UNSPLIT
            )
        pixels = processor.image_processor(image, **UNSPLIT, return_tensors="pt")["pixel_values"]
        ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
        with torch.no_grad():
            theirs.append(model(input_ids=ids, pixel_values=pixels).logits[0, -64:])
        ours += rows
    assert mean_kl(torch.cat(theirs), torch.stack(ours)) < 2e-5


def test_hidden_states_equal_transformers_and_warm_equals_cold(load, oracle, sample):
    model, processor = oracle
    image, options = (
        sample.rotate(7),
        {"mm_processor_kwargs": UNSPLIT, "pooling_params": PoolingParams(use_activation=False)},
    )
    cold, warm = (load(SMOLVLM).encode(user(image, "Point at the door."), **options)[0] for _ in range(2))
    assert cold.num_cached_tokens < 64 <= warm.num_cached_tokens
    assert torch.equal(cold.outputs.data, warm.outputs.data)
    pixels = processor.image_processor(image, **UNSPLIT, return_tensors="pt")["pixel_values"]
    expected = model.model(
        input_ids=torch.tensor([cold.prompt_token_ids]), pixel_values=pixels
    ).last_hidden_state[0]
    assert torch.cosine_similarity(cold.outputs.data, expected, dim=1).mean() >= 0.9999


@pytest.mark.slow
def test_mean_kl_of_quantized_weights(load, sample):
    """From the default format, which lies a hundred times closer to float32 than any bound."""
    fractal = PIL.Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 40).convert("RGB")
    chats = [user(image, "Describe this image in detail.") for image in (sample, fractal)]
    chats += [user("Why is the sky blue?"), user("Write a short story about a lighthouse.")]

    def logits(llm, answers):
        rows = []
        for chat, forced in zip(chats, answers, strict=True):
            params = greedy(len(forced) if forced else 64, ignore_eos=False)
            with recorded_logits(forced) as own:
                llm.chat(chat, params, mm_processor_kwargs=UNSPLIT)
            rows.append(torch.stack(own))
        return rows

    expected = logits(load(SMOLVLM), [None] * len(chats))
    answers = [rows.argmax(1).tolist() for rows in expected]
    for quantization, bound in [("int8", 0.003), ("int4", 0.2), ("w8a8", 0.003)]:
        actual = logits(LLM(SMOLVLM, quantization=quantization), answers)
        assert 0 < mean_kl(torch.cat(expected), torch.cat(actual)) < bound


def test_smollm2_equals_transformers():
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Why is the sky blue?"}],
    )
    with recorded_logits() as rows:
        [output] = LLM(name).chat(messages, greedy(48))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert (
        output.prompt_token_ids
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert output.outputs[0].text == tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    expected = model(torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])).logits[
        0, -48:
    ]
    assert mean_kl(expected, torch.stack(rows)) < 2e-5


def test_no_batch_chunk_cache_preemption_or_thread_count_changes_a_bit(load, sample):
    messages, params = user(sample.rotate(3), "What colour is the house?"), greedy(20)
    [alone] = load(SMOLVLM).chat(messages, params, mm_processor_kwargs=UNSPLIT)
    [cached] = load(SMOLVLM).chat(messages, params, mm_processor_kwargs=UNSPLIT)
    tight = LLM(
        SMOLVLM,
        kv_cache_memory_bytes=7 * page_bytes(load(SMOLVLM)),
        max_num_batched_tokens=13,
        mm_processor_kwargs=UNSPLIT,
    )
    with threads(1):
        _, crowded = tight.chat([user("Hi"), messages], [greedy(60), params])
    assert cached.num_cached_tokens
    assert crowded.metrics.num_preemptions
    assert bits(alone) == bits(cached) == bits(crowded)


def test_a_screenshot_with_one_changed_tile_encodes_two_units(load):
    screen = PIL.Image.new("RGB", (2048, 1536), "white")
    pen = PIL.ImageDraw.Draw(screen)
    pen.rectangle((0, 0, 2048, 60), "navy")
    load(SMOLVLM).chat(user(screen, "What is on the screen?"), greedy(1))
    pen.text((700, 760), "a few typed words", "red")
    [image] = load(SMOLVLM).chat(user(screen, "What is on the screen?"), greedy(1))[0].media
    assert (image.num_encoded_units, image.num_cached_units) == (2, 11)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLVLM, "ibm-granite/granite-docling-258M"])
def test_transformers_processor_and_tower_give_the_familys_own_answer(model, sample):
    chat = user(sample, "What is in this picture?")
    own, generic = (
        LLM(model, model_impl=way, max_model_len=1024, mm_processor_kwargs=UNSPLIT).chat(chat, greedy(12))[0]
        for way in ("auto", "transformers")
    )
    assert generic.prompt_token_ids == own.prompt_token_ids
    assert generic.outputs[0].token_ids == own.outputs[0].token_ids
