"""Llama against transformers, and through it the loading of checkpoints as they are published."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, CheckpointError, ConfigError
from tests.support.checkpoints import save_llama
from tests.support.engines import greedy, mean_kl, recorded_logits

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PROMPT = "The picture shows a river, a bridge and a market. " * 5


def logits_of(folder, **options):
    with recorded_logits() as rows:
        [output] = LLM(folder, **options).generate(PROMPT, greedy())
    return output.prompt_token_ids + output.outputs[0].token_ids[:-1], torch.stack(rows)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
        {"dtype": torch.bfloat16, "shard_size": "20KB"},
        {"dtype": torch.float16},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_equals_transformers(tmp_path, variant):
    folder = save_llama(tmp_path, **variant)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )
    ids, logits = logits_of(folder, dtype="float32")
    torch.testing.assert_close(logits, model(torch.tensor([ids])).logits[0, -4:], atol=1e-4, rtol=0)
    ids, logits = logits_of(folder)
    assert mean_kl(model(torch.tensor([ids])).logits[0, -4:], logits) < 2e-5


def test_the_old_config_layout_means_the_same(tmp_path):
    folder = save_llama(tmp_path, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3})
    _, expected = logits_of(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"], config["dtype"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "llama3", **LLAMA3}, "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits_of(folder)[1], expected)
    assert not torch.equal(logits_of(folder, hf_overrides={"rope_scaling": {"factor": 2.0}})[1], expected)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        (
            {"model.layers.0.self_attn.q_proj.bias": torch.ones(48)},
            "no place for.*layers.0.self_attn.q_proj.bias",
        ),
        (
            {"model.norm.weight": torch.ones(47)},
            r"model.norm.weight is \[47\], but the config implies \[48\]",
        ),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "model.norm.weight is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=name):
        LLM(folder)
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"has no {name}"):
        LLM(folder)


def test_pickled_weights_are_never_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="Only safetensors and GGUF weights are read"):
        LLM(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "pytorch_model.bin"}}')
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is damaged"):
        LLM(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "original_max_position_embeddings"),
        ({"hidden_act": "relu"}, "relu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_what_a_config_asks_for_is_done_or_refused(tiny_llama, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(tiny_llama, hf_overrides=overrides)


@pytest.mark.parametrize("fixture", ["tiny_llama", "tiny_smolvlm"])
def test_overrides_reach_the_decoder_in_any_layout(request, fixture, caplog):
    folder = request.getfixturevalue(fixture)
    assert not torch.equal(logits_of(folder, hf_overrides={"rope_theta": 7.0})[1], logits_of(folder)[1])
    assert LLM(folder, max_model_len=2048, hf_overrides={"max_position_embeddings": 4096, "colour": 1})
    assert "has no 'colour'" in caplog.text
    with pytest.raises(CheckpointError, match="dynamic"):
        LLM(folder, hf_overrides={"rope_scaling": {"rope_type": "dynamic"}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("modules.json", '["x"]'),
        ("model.safetensors.index.json", '{"weight_map": []}'),
        ("generation_config.json", '{"eos_token_id": "x"}'),
    ],
)
def test_a_field_of_the_wrong_kind_is_the_checkpoints_fault(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match="misstates a field"):
        LLM(folder)


def test_a_model_that_cannot_fit_is_refused_before_loading(tiny_llama, monkeypatch):
    monkeypatch.setattr("foveal.worker.loading.available_bytes", lambda *_: 1000)
    with pytest.raises(ConfigError, match="are free"):
        LLM(tiny_llama)
