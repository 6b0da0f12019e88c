import json

import pytest
import torch
import transformers

from foveal import LLM
from foveal.models.qwen.config import qwen2_config, qwen3_config
from tests.support.engines import greedy, mean_kl, recorded_logits, user
from tests.support.qwen import save_qwen

MESSAGES = [{"role": "user", "content": "Which river is this, and where does it rise?"}]


def logits_beside_the_reference(folder, **options):
    with recorded_logits() as rows:
        [output] = LLM(folder, **options).chat(MESSAGES, greedy(8))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids + output.outputs[0].token_ids[:-1]])).logits[0, -8:]
    return expected, torch.stack(rows)


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ("2", {}),
        ("2", {"tie_word_embeddings": True}),
        ("3", {}),
        ("3", {"attention_bias": True, "rope_parameters": {"rope_theta": 1e6}}),
    ],
    ids=str,
)
def test_equals_transformers(tmp_path, generation, config):
    folder = save_qwen(tmp_path, generation, **config)
    expected, logits = logits_beside_the_reference(folder, dtype="float32", max_num_batched_tokens=7)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("generation", ["2", "3"])
@pytest.mark.parametrize("outliers", [False, True])
def test_the_native_path_stays_close(tmp_path, generation, outliers):
    assert mean_kl(*logits_beside_the_reference(save_qwen(tmp_path, generation, outliers=outliers))) < 1e-4


@pytest.mark.parametrize(
    ("parse", "theirs"), [(qwen2_config, transformers.Qwen2Config), (qwen3_config, transformers.Qwen3Config)]
)
def test_fields_left_out_take_the_reference_defaults(parse, theirs):
    assert repr(parse({})) == repr(parse(theirs().to_dict()))


def test_a_sliding_window_counts_only_when_it_is_switched_on(tmp_path):
    folder = save_qwen(tmp_path, "2")
    assert not json.loads((folder / "config.json").read_text())["use_sliding_window"]
    plain, narrow = (
        LLM(folder, hf_overrides=overrides).chat(user("A river."), greedy())[0].outputs[0].logprobs
        for overrides in ({}, {"sliding_window": 2})
    )
    assert plain == narrow
    switched = {"use_sliding_window": True, "sliding_window": 2, "layer_types": None, "max_window_layers": 0}
    assert LLM(folder, hf_overrides=switched).chat(user("A river."), greedy())[0].outputs[0].logprobs != plain
