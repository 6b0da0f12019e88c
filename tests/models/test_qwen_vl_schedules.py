"""Rotary positions and DeepStack features follow the prompt, however its steps are cut or repeated."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from foveal import LLM
from tests.support.engines import add, bits, greedy, ledger, noise, user
from tests.support.qwen import save_qwen_vl

TURNS = [*user("Look.", noise(160, 64)), {"role": "assistant", "content": "A river."}, *user("And?")]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(save_qwen_vl(tmp_path_factory.mktemp("qwen"), "3"), mm_processor_kwargs={"min_pixels": 4096})


def stepped(llm, upset=lambda core, request: None):
    """Calls `upset` after three tokens. Gives the answer, and the positions last used at each index."""
    llm.reset_prefix_cache()
    core, request = llm._engine._core, add(llm, TURNS, greedy(8))
    with mock.patch.object(core, "_execute", wraps=core._execute) as execute:
        while len(request.sequences[0].token_ids) < len(request.prepared.prompt.token_ids) + 3:
            core.step()
        upset(core, request)
        while core.is_busy:
            core.step()
    chunks = [chunk for call in execute.call_args_list for chunk in call.args[0].chunks]
    used = [
        (index, tuple(place))
        for c in chunks
        for index, place in enumerate(np.transpose(c.positions), c.start)
    ]
    assert len(set(used)) == len(dict(used))  # an index that is computed again has the same positions
    return bits(request.take()), dict(used), len(used)


def preempt(core, request):
    core.scheduler._preempt(request.sequences[0])
    core.scheduler.pages.forget()


def discard_a_token(core, _):
    """It is computed, and its keys are written, but the step is never committed."""
    assert core._execute(core.scheduler.schedule()).result().samples


@pytest.mark.parametrize("upset", [preempt, discard_a_token])
def test_work_that_is_done_again_has_the_positions_of_the_first_time(llm, upset):
    *cold, computed = stepped(llm)
    *again, recomputed = stepped(llm, upset)
    assert (again, recomputed > computed, ledger(llm)) == (cold, True, (0, 0, 0))
    last, positions = max(cold[1].items())
    assert max(positions) < last  # so an index in a position's place would show


def test_every_chunk_size_from_a_hit_inside_the_image_beside_a_text_neighbour(llm, monkeypatch):
    image, scheduler = noise(128, 128), llm._engine._core.scheduler
    conversations = [user("Hello there"), user(image, "Who?")]
    llm.reset_prefix_cache()
    cold = llm.chat(conversations, greedy(2))
    budgets = scheduler._budgets
    for size in range(1, len(cold[1].prompt_token_ids) + 1):
        monkeypatch.setattr(scheduler, "_budgets", replace(budgets, tokens=size))
        llm.reset_prefix_cache()
        llm.chat(user(image, "Why?"), greedy(1))
        outputs = llm.chat(conversations, greedy(2))
        [(start, end)] = outputs[1].media[0].spans
        assert start < outputs[1].num_cached_tokens < end
        assert list(map(bits, outputs)) == list(map(bits, cold)), size
