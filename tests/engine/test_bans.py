"""`bad_words` and `no_repeat_ngram_size`, against their definitions."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal import LLM, RequestError, SamplingParams
from foveal.structured_outputs.bans import Bans
from tests.support.devices import DEVICES, use_triton
from tests.support.engines import bits, greedy, ledger

DIGITS = SimpleNamespace(encode=lambda text: [9 if digit == " " else int(digit) for digit in text])
runs = st.text("012", max_size=12)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama)


def bans_of(size, words=None):
    params = SamplingParams(bad_words=words, extra_args={"no_repeat_ngram_size": size})
    return Bans.of(params, None, DIGITS, 10).copy()


def banned_by(mask):
    flags = np.unpackbits(np.frombuffer(mask or b"\xff\xff", np.uint8), bitorder="little")
    return {str(token_id) for token_id in range(10) if not flags[token_id]}


def ngrams(ids, size):
    return [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]


@given(st.integers(0, 4), st.lists(st.text("012", min_size=1, max_size=4), max_size=3), runs, runs)
def test_the_masks_are_those_of_the_definition_and_a_draft_leaves_no_trace(size, words, answer, draft):
    def expected(text):
        repeats = {t for t in "012" if size and len(text) >= size and (text + t)[-size:] in text}
        return repeats | {t for t in "012" if (text + t).endswith(tuple(words))}

    bans = bans_of(size, words)
    for length, token in enumerate(answer):
        assert list(map(banned_by, bans.allowed_after(DIGITS.encode(draft)))) == [
            expected(answer[:length] + draft[: count + 1]) for count in range(len(draft))
        ]
        assert banned_by(bans.allowed()) == expected(answer[:length])
        bans.advance(int(token))


@pytest.mark.parametrize("size", [3, 100])
def test_a_late_token_costs_what_an_early_one_does(size):
    bans, lines = bans_of(size, ["01", "0120"]), []

    def counting(*_):
        lines[-1] += 1
        return counting

    for length in range(10_001):
        before = sys.gettrace()
        if length in (1000, 10_000):
            lines.append(0)
            sys.settrace(counting)
        bans.allowed()
        bans.advance(0)
        sys.settrace(before)
    assert lines[0] == lines[1] > 0


def test_no_ngram_of_the_answer_comes_twice(llm):
    few = {"allowed_token_ids": list(range(64, 70))}
    (free,) = llm.generate("x", greedy(60, **few))[0].outputs
    (held,) = llm.generate("x", greedy(60, **few, extra_args={"no_repeat_ngram_size": 4}))[0].outputs
    assert len(set(ngrams(free.token_ids, 4))) < 57 == len(set(ngrams(held.token_ids, 4)))


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(llm):
    encode = llm.get_tokenizer().encode
    words = [encode(text, False) for text in ("is", " is", "qz")]
    params = {"n": 4, "temperature": 100, "seed": 0, "allowed_token_ids": [i for word in words for i in word]}

    def said(**options):
        answers = llm.generate("x", greedy(100, **params, **options))[0].outputs
        return [any(tuple(w) in ngrams(a.token_ids, len(w)) for a in answers) for w in words]

    assert (said(), said(bad_words=["is", "qz"])) == ([True] * 3, [False] * 3)


def test_a_ban_that_leaves_no_token_is_the_requests_fault(llm):
    params = greedy(5, allowed_token_ids=[70, 71], extra_args={"no_repeat_ngram_size": 1})
    with pytest.raises(RequestError, match=r"forbid every token.*no_repeat_ngram_size"):
        llm.generate("x", params)
    assert ledger(llm) == (0, 0, 0)


def test_other_extra_args_are_named_or_refused(llm, caplog):
    assert bits(llm.generate("x", greedy(extra_args={"debug": False}))[0]) == bits(
        llm.generate("x", greedy())[0]
    )
    assert caplog.messages == ["The field 'debug' has no effect."]
    for wrong in ({"ngram_size": 30}, {"no_repeat_ngram_sise": 3}, {"no_repeat_ngram_size": 2.5}):
        with pytest.raises(RequestError, match="no_repeat_ngram_size") as raised:
            SamplingParams(extra_args=wrong)
        assert raised.value.param == "extra_args"


@pytest.mark.parametrize("device", DEVICES)
def test_on_a_gpu_no_step_runs_ahead_of_a_ban(tiny_llama, monkeypatch, device):
    use_triton(monkeypatch)
    llm = LLM(tiny_llama, kv_cache_memory_bytes=1 << 20, max_model_len=64)
    params = greedy(4, logit_bias={65: 90, 66: 60, 67: 30}, extra_args={"no_repeat_ngram_size": 2})
    assert llm.generate("x", params)[0].outputs[0].token_ids == [65, 65, 66, 65]
