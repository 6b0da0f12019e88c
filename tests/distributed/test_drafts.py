import pytest

from foveal import LLM
from tests.support.drafts import accepted, drafts_from, whole
from tests.support.engines import greedy, user
from tests.support.ranks import PIPELINE, TENSOR


@pytest.mark.parametrize("layout", [PIPELINE, TENSOR], ids=["stages", "tensor ranks"])
def test_drafts_change_no_bit_on_ranks(tiny_llama, layout):
    turns = [user("Hi" * count) for count in range(1, 5)]
    params = greedy(30, temperature=0.9, seed=3, repetition_penalty=1.4)
    with LLM(tiny_llama, **layout) as llm:
        with drafts_from([], 0):
            expected = llm.chat(turns, params)
        with drafts_from(expected, 5):
            outputs = llm.chat(turns, params)
    assert (whole(outputs), accepted(expected) < 10, accepted(outputs) > 80) == (whole(expected), True, True)
