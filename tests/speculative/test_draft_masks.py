"""A grammar's masks for drafted tokens are those that the tokens would get if they were chosen."""

import random
from types import SimpleNamespace
from unittest import mock

import llguidance
import numpy as np
import pytest
from llguidance import LLMatcher

from foveal.structured_outputs.matcher import Matcher


class Bytes(SimpleNamespace):
    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


# The longer tokens span two terminals, so that a mask depends on more than the one in progress.
TOKENS = [*(bytes([byte]) for byte in range(256)), b"<eos>", b"q1", b"q2", b"1a", b'",', b'"]', b"]]"]
VOCABULARY = llguidance.LLTokenizer(
    llguidance.TokenizerWrapper(
        Bytes(tokens=TOKENS, eos_token_id=256, bos_token_id=None, special_token_ids=[256])
    )
)
BRANCHES = 'start: ("a" W "1" | "b" W "2")+\nW: /[pq]+/'
NESTED = 'start: list\nlist: "[" (list | /"[pq]*"/) ("," list)* "]"'
WITH_A_STOP = 'start: (word "b")+\nword[stop="z"]: /[pq]*/'


def start(grammar, tokens=()):
    matcher = LLMatcher(VOCABULARY, grammar, log_level=0)
    assert matcher.consume_tokens(list(tokens))
    return matcher


def some_way_on(grammar, tokens, draws):
    """A token that is allowed, and does not end the answer."""
    bits = np.unpackbits(np.frombuffer(start(grammar, tokens).compute_bitmask(), np.uint8), bitorder="little")
    allowed = [each for each in np.flatnonzero(bits).tolist() if each != 256]
    ways = [each for each in allowed if not start(grammar, [*tokens, each]).is_stopped()]
    return draws.choice(ways)


@pytest.mark.parametrize(
    "grammar", [BRANCHES, NESTED, WITH_A_STOP], ids=["branches", "nested", "with a stop"]
)
def test_earlier_drafts_leave_no_trace(grammar):
    draws = random.Random(0)
    for _ in range(3):
        matcher, answer = Matcher(start(grammar)), []
        while len(answer) < 8:
            draft, expected = [], []
            for _ in range(draws.randrange(4)):
                draft.append(some_way_on(grammar, answer + draft, draws))
                expected.append(start(grammar, answer + draft).compute_bitmask())
            assert list(matcher.allowed_after([*draft, ord("!")])) == expected
            answer.append(some_way_on(grammar, answer, draws))
            matcher.advance(answer[-1])


def test_a_wrong_draft_leaves_no_mask_behind():
    matcher = Matcher(start(BRANCHES))
    matcher.allowed_after(b"ap")
    matcher.advance(ord("b"))
    assert list(matcher.allowed_after(b"p")) == [start(BRANCHES, b"bp").compute_bitmask()]


def test_the_answer_so_far_is_copied_once():
    matcher = Matcher(inner := mock.Mock(wraps=start(BRANCHES)))
    for token_id in b"ap1bq2" * 5:
        assert list(matcher.allowed_after([token_id]))
        matcher.advance(token_id)
    assert inner.deep_copy.call_count == 1
