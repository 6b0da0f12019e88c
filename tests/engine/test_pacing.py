"""Encoding stops part way and resumes. The clock is taken out: every chance to pause is taken."""

import gc
import weakref
from unittest import mock

import pytest
import transformers

from foveal import LLM, LoRARequest
from foveal.scheduler.pacing import STEP_SECONDS, Pacer
from tests.support.adapters import save_adapter
from tests.support.engines import add, bits, greedy, ledger, noise, runner_of, user


@pytest.fixture
def llm(tiny_smolvlm, monkeypatch):
    monkeypatch.setattr("foveal.engine.core.STEP_SECONDS", 1e-12)
    monkeypatch.setattr("foveal.ops.cpu_backend._PIECE_PRODUCTS", 60_000)
    return LLM(tiny_smolvlm, mm_processor_kwargs={"do_image_splitting": False})


def test_a_stream_runs_on_inside_one_units_encoding_and_no_bit_changes(llm, tiny_smolvlm, tmp_path):
    save_adapter(
        transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm), tmp_path, "all-linear"
    )
    adapter, core = LoRARequest("a", 1, tmp_path), llm._engine._core
    stream, photo = add(llm, user("Hi"), greedy(200)), add(llm, user(noise(), "What?"), greedy(), adapter)
    steps = 0
    while not photo.has_tokens:
        assert stream in core.step(paced=True)
        steps += 1
    assert steps > 25  # the tower has 12 ops that may pause, and each is cut into pieces
    while core.is_busy:
        core.step(paced=True)

    fresh = LLM(tiny_smolvlm, mm_processor_kwargs={"do_image_splitting": False})
    assert bits(photo.take()) == bits(fresh.chat(user(noise(), "What?"), greedy(), lora_request=adapter)[0])
    assert bits(stream.take()) == bits(fresh.chat(user("Hi"), greedy(200))[0])


def test_an_abort_drops_the_unfinished_work(llm):
    core, encoder = llm._engine._core, runner_of(llm).encoder
    photo = add(llm, user(noise()), greedy())
    for _ in range(5):
        core.step(paced=True)
    assert encoder._paused
    core.abort(photo)
    while core.is_busy:
        core.step(paced=True)
    assert (encoder._paused, encoder.rows, ledger(llm)) == (None, {}, (0, 0, 0))


def test_closing_during_an_encode_releases_the_model(llm):
    encoder = weakref.ref(runner_of(llm).encoder)
    add(llm, user(noise()), greedy())
    llm._engine._core.step(paced=True)
    assert encoder()._paused
    llm.close()
    gc.collect()
    assert encoder() is None


def test_the_pacer_follows_the_measured_rate():
    pacer = Pacer()
    for rate in (3000, 400, 10):
        for _ in range(5):
            pacer.observe(pacer.prompt_tokens, pacer.prompt_tokens / rate)
            pacer.observe(0, 0.005)
        assert pacer.prompt_tokens == pytest.approx(max(16, rate * STEP_SECONDS), abs=1)


def test_prefill_recovers_from_one_slow_step(llm, monkeypatch):
    monkeypatch.undo()
    core, sizes = llm._engine._core, []
    monkeypatch.setattr("foveal.engine.core.time", mock.Mock(time=lambda: 0.0))  # every step is instant
    add(llm, user("Hi"), greedy(20)).is_streamed = True
    core.step(paced=True)
    core._pacer.observe(1000, 60.0)
    (prompt,) = add(llm, {"prompt_token_ids": [7] * 900}, greedy()).sequences
    for _ in range(3):
        core.step(paced=True)
        sizes.append(prompt.computed - sum(sizes))
    assert 4 * 4 * 16 == 4 * 4 * sizes[0] <= 4 * sizes[1] <= sizes[2]
