"""A token costs the same however many came before it. benchmarks/limits.py measures that in seconds."""

import cProfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal import LLM, RepetitionDetectionParams, SamplingParams
from foveal.core.step import TokenCounts
from foveal.engine.aio import engine_loop
from foveal.engine.repetition import RepetitionDetector
from foveal.server.protocol import replies
from tests.server.client import CHAT, GREEDY, events_of, question

TOKENS = 120
GENERATE = {
    "input_ids": [5],
    "sampling_params": {"max_new_tokens": TOKENS, **GREEDY},
    "return_logprob": True,
    "top_logprobs_num": 2,
    "return_text_in_logprobs": True,
}
SCORED = {
    CHAT: question(max_tokens=TOKENS, logprobs=True, top_logprobs=2),
    "/v1/completions": {"prompt": "Hi", "max_tokens": TOKENS, "logprobs": 2, **GREEDY},
    "/v1/responses": {"input": "Hi", "max_output_tokens": TOKENS, "top_logprobs": 2, **GREEDY},
    "/generate": GENERATE,
}


@pytest.fixture
def scored(monkeypatch):
    """Counts the tokens whose logprobs are spelt, in streams that hear of each step."""
    monkeypatch.setattr(engine_loop, "_SECONDS_PER_UPDATE", 0)
    with mock.patch.object(replies, "_scores", wraps=replies._scores) as scores:
        yield scores


@pytest.mark.parametrize("path", SCORED)
def test_a_streamed_logprob_is_spelt_once(server, scored, path):
    assert len(events_of(server.post(path, json={**SCORED[path], "stream": True}))) > 1
    assert scored.call_count == TOKENS


def test_each_chunk_of_generate_repeats_what_was_spelt_before(server, scored):
    body = {**GENERATE, "input_ids": [5, 6, 7], "logprob_start_len": 0}
    body["sampling_params"] = {**body["sampling_params"], "n": 2, "temperature": 1, "seed": 0}
    chunks = server.chunks(body, "/generate")
    assert scored.call_count == 2 * TOKENS + 2
    wholes = server.ask(body, "/generate")
    for chunk in chunks:
        whole, length = wholes[chunk["index"]], chunk["meta_info"]["completion_tokens"]
        assert chunk["output_ids"] == whole["output_ids"][:length]
        for name in ("output_token_logprobs", "output_top_logprobs"):
            assert chunk["meta_info"][name] == whole["meta_info"][name][:length]
        for name in ("input_token_logprobs", "input_top_logprobs"):
            assert chunk["meta_info"][name] == whole["meta_info"][name]


def test_ten_times_the_tokens_take_ten_times_the_calls_and_penalties_count_each_once(tiny_llama):
    options = {
        "logprobs": 1,
        "stop": "never",
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.01,
        "repetition_detection": {"max_pattern_size": 1024, "min_pattern_size": 20, "min_count": 2},
        "allowed_token_ids": list(range(70, 80)),
    }
    counted, after = [], TokenCounts.after

    def watched(counts, token_ids):
        counted.append(len(token_ids))
        assert len(counts.ids) <= 11
        return after(counts, token_ids)

    def calls(tokens):
        params = SamplingParams(max_tokens=tokens, temperature=100, seed=0, **options)
        with cProfile.Profile() as profile:
            assert len(llm.generate({"prompt_token_ids": [5]}, params)[0].outputs[0].token_ids) == tokens
        return sum(entry.callcount for entry in profile.getstats())

    with LLM(tiny_llama, speculative_config={"num_speculative_tokens": 0}) as llm:
        calls(2)
        assert calls(600) <= 10 * calls(60)
        with mock.patch.object(TokenCounts, "after", watched):
            calls(60)
    assert sum(counted) == 59


@given(st.lists(st.integers(0, 1), max_size=30), st.integers(0, 3), st.integers(0, 4), st.integers(2, 4))
def test_a_loop_is_found_exactly_when_the_tokens_end_in_one(tokens, shortest, more, count):
    sizes = {"min_pattern_size": shortest, "max_pattern_size": shortest + more}
    detector = RepetitionDetector(RepetitionDetectionParams(**sizes, min_count=count))
    for end, token in enumerate(tokens, 1):
        assert detector.push(token) == any(
            tokens[:end][-size * count :] == tokens[:end][-size:] * count
            for size in range(max(1, shortest), min(shortest + more, end // count) + 1)
        )
