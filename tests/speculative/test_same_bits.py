"""Drafts that are right, wrong or half right change no bit of an answer."""

import pytest
import torch
import transformers

from foveal import LLM, ConfigError, LoRARequest, PoolingParams
from foveal.engine.request import Job
from foveal.prompt.inputs import Chat
from tests.support.adapters import save_adapter
from tests.support.devices import DEVICES, use_triton
from tests.support.drafts import OFF, accepted, drafts_from, whole
from tests.support.engines import bits, greedy, ledger, noise, page_bytes, runner_of, user

TURNS = [user(noise(), "What?"), user("Hello"), user("Tell me more, and more.")]
SAMPLED = {"temperature": 0.9, "seed": 3}
OPTIONS = {
    "greedy": {},
    "sampled": {**SAMPLED, "top_p": 0.9, "n": 2},
    "penalties": {**SAMPLED, "repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": 0.3},
    "min_tokens": {**SAMPLED, "ignore_eos": False, "min_tokens": 9, "stop_token_ids": list(range(0, 256, 3))},
    "stop strings": {**SAMPLED, "allowed_token_ids": list(range(64, 80)), "stop": ["a", "bc", "f"]},
    "grammar": {
        **SAMPLED,
        "ignore_eos": False,
        "structured_outputs": {"regex": r"[a-z]{3} is [0-9]{9,20}\."},
    },
    "bans": {"allowed_token_ids": list(range(64, 74)), "extra_args": {"no_repeat_ngram_size": 2}},
    "bans in a grammar": {**SAMPLED, "bad_words": ["ab", "cc"], "structured_outputs": {"regex": "[a-c]{50}"}},
    "repetition": {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}},
}


@pytest.fixture(scope="module")
def plain(tiny_smolvlm):
    return LLM(tiny_smolvlm, speculative_config=OFF)


@pytest.fixture(scope="module")
def drafting(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.mark.parametrize("right", [0, 2, 40])
@pytest.mark.parametrize("name", OPTIONS)
def test_under_every_option(plain, drafting, name, right):
    params = greedy(40, **OPTIONS[name])
    expected = plain.chat(TURNS, params)
    with drafts_from(expected, right):
        outputs = drafting.chat(TURNS, params)
    assert (whole(outputs), ledger(drafting)) == (whole(expected), (0, 0, 0))
    assert sum(output.metrics.num_draft_tokens for output in expected) == 0
    assert accepted(outputs) > 0 or not right


def test_with_8_bit_activations(tiny_smolvlm):
    params = greedy(40, **SAMPLED)
    expected = LLM(tiny_smolvlm, speculative_config=OFF, quantization="w8a8").chat(TURNS, params)
    with drafts_from(expected, 5):
        outputs = LLM(tiny_smolvlm, quantization="w8a8").chat(TURNS, params)
    assert (whole(outputs), accepted(outputs) > 0) == (whole(expected), True)


def test_under_pre_emption(plain, tiny_smolvlm):
    turns, params = [user("Hi" * count) for count in range(1, 5)], greedy(60, **OPTIONS["penalties"])
    tight = LLM(
        tiny_smolvlm,
        kv_cache_memory_bytes=12 * page_bytes(plain),
        max_model_len=160,
        max_num_batched_tokens=24,
    )
    expected = plain.chat(turns, params)
    with drafts_from(expected, 5):
        outputs = tight.chat(turns, params)
    assert (whole(outputs), accepted(outputs) > 50, ledger(tight)) == (whole(expected), True, (0, 0, 0))
    assert any(output.metrics.num_preemptions for output in outputs)


def test_beside_an_adapter(plain, drafting, tiny_smolvlm, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm)
    save_adapter(model, tmp_path, ["q_proj", "down_proj", "lm_head"])
    adapters = [LoRARequest("a", 1, tmp_path), None, LoRARequest("a", 1, tmp_path)]
    expected = plain.chat(TURNS, greedy(20), lora_request=adapters)
    with drafts_from(expected, 3):
        outputs = drafting.chat(TURNS, greedy(20), lora_request=adapters)
    assert (whole(outputs), accepted(outputs) > 30) == (whole(expected), True)


def test_the_answers_hidden_states_and_its_cached_pages(plain, drafting):
    def with_states(llm):
        llm.reset_prefix_cache()
        job = Job(Chat(TURNS[1]), greedy(50), pooling=PoolingParams(use_activation=False))
        (delta,) = llm._collect([job], False, lambda delta: delta)
        again = {"prompt_token_ids": [*delta.prompt_token_ids, *delta.outputs[0].token_ids]}
        return delta, llm.generate(again, greedy(1))[0]

    expected, continued = with_states(plain)
    with drafts_from([expected], 6):
        delta, after_drafts = with_states(drafting)
    assert torch.equal(torch.vstack(delta.tensors), torch.vstack(expected.tensors))
    assert (bits(after_drafts), after_drafts.num_cached_tokens) == (
        bits(continued),
        continued.num_cached_tokens,
    )
    assert accepted([delta]) > 30


def test_a_draft_that_breaks_the_model_fails_nothing(plain, tiny_smolvlm):
    llm = LLM(tiny_smolvlm, dtype="float32", speculative_config={})
    expected, broken = llm.chat(TURNS[1], greedy(12)), llm.get_tokenizer().encode("~")[-1]
    runner_of(llm)._decoder._embedding[broken] = torch.nan
    with drafts_from(expected, 2, broken):
        (output,) = llm.chat(TURNS[1], greedy(12))
    assert (output.outputs[0].token_ids, ledger(llm)) == (expected[0].outputs[0].token_ids, (0, 0, 0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["penalties", "grammar", "bans"])
def test_on_a_gpu_drafts_must_be_asked_for(tiny_smolvlm, monkeypatch, device, name):
    use_triton(monkeypatch)
    # Sampling among few tokens, so that a GPU's rounding does not change the choice.
    params = greedy(8, **OPTIONS[name] | {"temperature": 0, "logit_bias": {65: 60, 66: 59, 16: 50, 17: 49}})
    sizes = {"kv_cache_memory_bytes": 1 << 22, "max_model_len": 256, "mm_processor_cache_gb": 0.01}
    expected = LLM(tiny_smolvlm, **sizes).chat(TURNS[1], params)
    with drafts_from(expected, 2):
        outputs = LLM(tiny_smolvlm, speculative_config={"method": "ngram"}, **sizes).chat(TURNS[1], params)
    assert outputs[0].outputs[0].token_ids == expected[0].outputs[0].token_ids
    assert (expected[0].metrics.num_draft_tokens, accepted(outputs) >= 4) == (0, True)


def test_the_most_tokens_of_a_draft_can_be_set(plain, tiny_smolvlm):
    expected = plain.chat(TURNS[1], greedy(31))
    with drafts_from(expected, 40):
        outputs = LLM(tiny_smolvlm, speculative_config={"num_speculative_tokens": 2}).chat(
            TURNS[1], greedy(31)
        )
    assert accepted(outputs) == 20


@pytest.mark.parametrize(
    "config", [{"method": "eagle"}, {"model": "small"}, {"num_speculative_tokens": -1}, 3]
)
def test_other_kinds_of_drafting_are_refused(tiny_smolvlm, config):
    with pytest.raises(ConfigError, match="speculative_config"):
        LLM(tiny_smolvlm, speculative_config=config)
