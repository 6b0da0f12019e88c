"""The engine's features on recurrent, windowed and sparse layers."""

import pytest
import torch
import transformers

from foveal import LLM, LoRARequest
from tests.support.adapters import linear_names, save_adapter
from tests.support.drafts import OFF, accepted, drafts_from, whole
from tests.support.engines import bits, greedy, ledger, noise, recorded_logits, runner_of, user
from tests.support.families import save_family
from tests.support.qwen import text_only

TURNS = [user(noise(), "What?"), user("Hello"), user("Tell me more, and more. " * 3)]


@pytest.fixture(scope="module", params=["qwen3.5-moe", "gemma-e"])
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param)


@pytest.fixture(scope="module")
def _engine(folder):
    return LLM(folder, max_model_len=512)


@pytest.fixture
def llm(_engine):
    _engine.reset_prefix_cache()
    return _engine


def test_no_batch_replay_draft_or_shortage_changes_a_bit(folder, llm):
    params = greedy(40, temperature=0.9, seed=1, n=2)
    plain = LLM(folder, max_model_len=512, speculative_config=OFF, enforce_eager=True, max_num_seqs=1)
    expected = plain.chat(TURNS, params)
    for right in (0, 2, 19):
        with drafts_from(expected, right):
            outputs = llm.chat(TURNS, params)
        assert (whole(outputs), accepted(outputs) > 20) == (whole(expected), right > 0)
    decoder = runner_of(llm)._decoder
    size = 12 * (decoder.page_bytes + 16 * 48 * 4)
    if decoder.state_bytes:
        size = max(size, 8 * decoder.state_bytes)
    tight = LLM(folder, kv_cache_memory_bytes=size)
    with drafts_from(expected, 5):
        assert whole(tight.chat(TURNS, params)) == whole(expected)
    assert ledger(tight) == (0, 0, 0)


def test_the_next_turn_goes_on_from_the_last_header(llm):
    first = user(noise(), "What is in this picture? " * 3)
    later = [*first, {"role": "assistant", "content": "A river."}, *user("And?")]
    cold = llm.chat(later, greedy())[0]
    llm.reset_prefix_cache()
    shared = len(llm.chat(first, greedy())[0].prompt_token_ids)
    [warm] = llm.chat(later, greedy())
    assert (bits(warm), warm.num_cached_tokens > shared - 32) == (bits(cold), True)


def test_a_hit_loses_no_hidden_state(llm):
    cold, warm = (llm.encode("A bridge. " * 9, pooling_task="token_embed")[0] for _ in range(2))
    assert warm.num_cached_tokens > 0
    assert torch.equal(cold.outputs.data, warm.outputs.data)


def test_an_adapter_equals_peft(folder, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    targets = [name for name in linear_names(model) if "language_model" in name]
    adapted, adapter = save_adapter(model, tmp_path, targets), LoRARequest("all", 1, tmp_path)
    with recorded_logits() as rows:
        [output] = LLM(folder, max_model_len=512, dtype="float32").chat(
            TURNS[2], text_only(4), lora_request=adapter
        )
    ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
    torch.testing.assert_close(torch.stack(rows), adapted(input_ids=ids).logits[0, -4:], atol=1e-4, rtol=0)
