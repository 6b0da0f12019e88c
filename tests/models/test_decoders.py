"""The text models that are wiring over the shared layers, against transformers."""

import copy
import json

import pytest
import torch
import transformers

from foveal import LLM
from foveal.errors import CheckpointError, ConfigError
from tests.support.checkpoints import TEXT_CONFIG, randomized, tiny_tokenizer
from tests.support.engines import greedy, mean_kl, recorded_logits

STORY = "The river runs under the bridge, past the market and into the sea. " * 2
MIXED = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
# Each has a type, its settings, and changes to config.json that put them as published checkpoints do.
MODELS = {
    "mistral": ("mistral", {"sliding_window": 9}, {}),
    "ministral": ("ministral", {"sliding_window": 9, "layer_types": MIXED, "head_dim": 16}, {}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
        {},
    ),
    "qwen2-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, {}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}, {"max_position_embeddings": 256}),
    "ernie": ("ernie4_5", {"head_dim": 16, "use_bias": True}, {}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
        },
        {},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "sliding_window": 9, "query_pre_attn_scalar": 200, "final_logit_softcapping": 5.0},
        {
            "layer_types": None,
            "sliding_window_pattern": 2,
            "rope_parameters": None,
            "rope_local_base_freq": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "lfm2": (
        "lfm2",
        {"full_attn_idxs": [1], "block_multiple_of": 16},
        {"layer_types": None, "block_ff_dim": 80, "intermediate_size": 1},
    ),
}


def save(folder, name):
    model_type, settings, published = MODELS[name]
    tokenizer = tiny_tokenizer(["<end>"], eos_token="<end>")
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **TEXT_CONFIG | ids | copy.deepcopy(settings))
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.get_input_embeddings().weight.data /= 4  # or a tied head's logits would be far beyond a real one's
    model.save_pretrained(folder)
    (folder / "config.json").write_text(
        json.dumps(
            json.loads(config.to_json_string()) | published | {"architectures": [type(model).__name__]}
        )
    )
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_equals_transformers_in_chunks_and_after_a_cache_hit(tmp_path, name):
    folder = save(tmp_path, name)
    with recorded_logits() as rows:
        (output,) = LLM(folder, dtype="float32", max_model_len=256).generate(STORY, greedy())
    answer = output.outputs[0].token_ids
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        expected = model(torch.tensor([[*output.prompt_token_ids, *answer[:-1]]])).logits[0, -len(answer) :]
    torch.testing.assert_close(torch.stack(rows), expected, atol=1e-4, rtol=0)

    native = LLM(folder, max_model_len=256, max_num_batched_tokens=23)
    with recorded_logits(forced=answer) as rows:
        _, again = (native.generate(STORY, greedy())[0] for _ in range(2))
    cold, warm = torch.stack(rows).chunk(2)
    assert mean_kl(expected, cold) < 1e-4
    assert again.num_cached_tokens
    assert torch.equal(cold, warm)


def test_yarn_stretches_the_context_as_far_as_the_ops_are_exact(tmp_path):
    assert LLM(save(tmp_path / "qwen", "qwen3-yarn"), max_model_len=1024)
    with pytest.raises(ConfigError, match="the model's 256 positions"):
        LLM(save(tmp_path / "ministral", "ministral3"), max_model_len=257)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("lfm2", "conv_bias", True),
        ("ministral", "layer_types", ["chunked_attention"] * 2),
    ],
)
def test_what_no_op_does_is_refused_by_name(tmp_path, name, setting, value):
    with pytest.raises(CheckpointError, match=setting):
        LLM(save(tmp_path, name), hf_overrides={setting: value})
