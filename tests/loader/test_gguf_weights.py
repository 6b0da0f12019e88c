"""GGUF files against the float32 model of their dequantised weights."""

from functools import cache, partial
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from foveal import LLM, LoRARequest, PoolingParams
from foveal.loader.gguf.blocks import coded_form
from foveal.loader.gguf.header import read_header
from foveal.loader.tensors import OpenFiles
from foveal.ops import _native
from foveal.ops.backend import Linear
from foveal.ops.coded import Coded, Codes, Form, as_floats
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from foveal.ops.cpu_packing import Packer
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_idefics3, save_llama
from tests.support.engines import bits, greedy, mean_kl, noise, recorded_logits, user
from tests.support.families import save_family
from tests.support.gguf_files import Converted, encoded, write
from tests.support.qwen import save_qwen, save_qwen_vl

TEXT = "The river runs under the bridge, past 12 markets."
CODED = ["Q3_K", "Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS"]
# Widths that are whole blocks, so that embeddings, experts and reordered heads keep their codes.
_WIDE = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
_QWEN = {
    "text_config": _WIDE | {"linear_value_head_dim": 32, "mlp_only_layers": []},
    "vision_config": {"out_hidden_size": 64},
}
_GEMMA = _WIDE | {"hidden_size_per_layer_input": 16}
FAMILIES = {
    "llama": partial(save_llama, hidden_size=64, attention_bias=True, mlp_bias=True),
    "qwen2": partial(save_qwen, generation="2", hidden_size=64, tie_word_embeddings=True),
    "qwen3": partial(save_qwen, generation="3"),
    "idefics3": partial(save_idefics3, hidden_size=64),
    **{f"qwen{each}-vl": partial(save_qwen_vl, generation=each) for each in ("2", "2.5", "3")},
    **{name: partial(save_family, name=name, **_QWEN) for name in ("qwen3.5", "qwen3.5-moe", "qwen3-vl-moe")},
    "gemma-e": partial(save_family, name="gemma-e", text_config=_GEMMA),
    "gemma-moe": partial(save_family, name="gemma-moe", text_config=_WIDE),
}


def mixed(name):
    """As in llama.cpp's recipes, the values and the last layer of an MLP get more bits."""
    return "Q8_0" if "v_proj" in name else "Q5_1" if "down_proj" in name else "Q4_0"


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return cache(lambda family: FAMILIES[family](tmp_path_factory.mktemp("source")))


def load(model, **options):
    return LLM(model, max_model_len=1024, **options)


def answer(llm, *parts, **options):
    with recorded_logits(forced=range(40, 46)) as rows:
        (output,) = llm.chat(user(*parts, TEXT), greedy(6), **options)
    return output.prompt_token_ids, torch.stack(rows)


def assert_matches(path, plain, *parts, **options):
    ids, expected = answer(load(plain, dtype="float32"), *parts)
    own_ids, exact = answer(load(path, dtype="float32", **options), *parts)
    assert own_ids == ids
    torch.testing.assert_close(exact, expected, atol=1e-4, rtol=0)
    assert mean_kl(expected, answer(load(path, **options), *parts)[1]) < 1e-4


@pytest.mark.parametrize("kind", [*CODED, "F16", "BF16", "Q2_K", "MXFP4"])
def test_each_type_is_read_as_its_library_reads_it(tmp_path, kind):
    generator, path = np.random.default_rng(0), tmp_path / "one.gguf"
    data = encoded(generator.standard_normal((40, 512), np.float32), Type[kind], generator)
    write(path, "llama", {}, {"one": (data, Type[kind])})
    matrix = read_header([path]).tensors["one"].read(range(3, 40), OpenFiles())
    expected = torch.tensor(gguf.dequantize(data, Type[kind])[3:])
    torch.testing.assert_close(as_floats(matrix).float(), expected, atol=1e-6, rtol=0)
    assert isinstance(matrix, Coded) == (kind in CODED) == bool(coded_form(Type[kind]))
    for name in instruction_sets():
        ops = CpuBackend(name)
        packed = ops.embed(ops.pack_as("plain", matrix), torch.arange(37))
        assert (packed - expected).norm() < 5e-4 * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_its_dequantised_weights(source_of, tmp_path, family, caplog):
    converted = Converted(source := source_of(family), mixed)
    path, plain = converted.save(tmp_path / "gguf"), converted.save_dequantised(tmp_path / "plain")
    is_enough = family in ("llama", "qwen2", "qwen3", "idefics3")
    images = [noise(130, 70)] if converted.tower else []
    assert_matches(path, plain, *images, tokenizer=None if is_enough else source)
    assert "are widened" not in caplog.text


@pytest.mark.parametrize(
    "family", ["idefics3", "qwen2.5-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe", "gemma-e", "gemma-moe"]
)
def test_a_decoder_runs_without_its_tower(source_of, tmp_path, family, caplog):
    path = Converted(source := source_of(family)).save(tmp_path)
    (tmp_path / "mmproj-F16.gguf").unlink()
    (ids, expected), actual = (answer(load(model, dtype="float32")) for model in (source, path))
    assert actual[0] == ids
    torch.testing.assert_close(actual[1], expected, atol=1e-4, rtol=0)
    assert "takes only text" in caplog.text


def test_the_types_of_256_weights_and_floats_mix_in_one_layer(tmp_path, caplog):
    kinds = {"embed": "Q6_K", "q_": "Q4_K", "k_": "F16", "v_": "Q6_K", "o_": "Q5_K", "gate": "Q3_K"}
    kinds |= {"up": "IQ4_XS", "down": "Q2_K"}
    source = save_llama(tmp_path / "source", hidden_size=256, intermediate_size=256, tie_word_embeddings=True)
    converted = Converted(source, lambda name: next((kinds[k] for k in kinds if f".{k}" in name), "F32"))
    path = converted.save(tmp_path / "gguf")
    assert_matches(path, converted.save_dequantised(tmp_path / "plain"))
    assert [record.message[:28] for record in caplog.records] == ["Q2_K weights are widened as "]
    with mock.patch.object(Packer, "_from_floats", autospec=True, side_effect=Packer._from_floats) as pack:
        load(path)
    shapes = [part.shape for call in pack.call_args_list for part in call.args[2]]
    assert shapes == [(128, 256), (256, 256)] * 2  # the keys' floats, and the widened Q2_K


def test_fused_tensors_and_a_draft_layer_change_nothing(source_of, tmp_path):
    converted = Converted(source_of("qwen3.5"), lambda name: "Q8_0")
    expected = answer(load(converted.save(tmp_path / "apart"), mmproj=""))
    converted.fuse("attn_qkv_gate", "attn_qkv", "attn_gate")
    converted.fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    converted.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    converted.fields |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    converted.tensors["blk.4.nextn.eh_proj.weight"] = np.ones((2, 2), np.float32), Type.F32
    assert torch.equal(answer(load(converted.save(tmp_path / "fused"), mmproj=""))[1], expected[1])


def test_an_older_tower_has_its_mlps_named_the_other_way_round(source_of, tmp_path):
    converted = Converted(source_of("idefics3"))
    expected = answer(load(converted.save(tmp_path / "new")), noise())
    converted.tower = {
        name.replace("up", "down") if "up" in name else name.replace("down", "up"): tensor
        for name, tensor in converted.tower.items()
    }
    assert torch.equal(answer(load(converted.save(tmp_path / "old")), noise())[1], expected[1])


def test_no_batch_chunk_or_draft_changes_a_bit(source_of, tmp_path):
    path = Converted(source_of("qwen3.5-moe"), mixed).save(tmp_path)
    prompts, no_drafts = [TEXT * 3, "Hi", TEXT], {"num_speculative_tokens": 0}
    apart = load(path, mmproj="", max_num_seqs=1, max_num_batched_tokens=5, speculative_config=no_drafts)
    expected, together = apart.generate(prompts, greedy(8)), load(path, mmproj="")
    drafted = [greedy(8, prediction=output.outputs[0].text) for output in expected]
    assert list(map(bits, together.generate(prompts, drafted))) == list(map(bits, expected))
    states = (llm.encode(TEXT, PoolingParams(), pooling_task="token_embed") for llm in (apart, together))
    assert torch.equal(*(outputs[0].outputs.data for outputs in states))


@pytest.mark.parametrize(
    ("family", "modules"),
    [("idefics3", ["q_proj", "k_proj", "down_proj"]), ("qwen3.5", ["in_proj_qkv", "in_proj_a", "out_proj"])],
)
def test_the_originals_adapter_applies_to_reordered_layers(source_of, tmp_path, family, modules):
    converted = Converted(source_of(family), mixed)
    path, plain = converted.save(tmp_path / "gguf"), converted.save_dequantised(tmp_path / "plain")
    model = transformers.AutoModelForImageTextToText.from_pretrained(plain)
    save_adapter(model, tmp_path / "adapter", modules, use_dora=True)
    adapted, llm = {"lora_request": LoRARequest("a", 1, tmp_path / "adapter")}, load(path, tokenizer=plain)
    _, expected = answer(load(plain, dtype="float32"), noise(), **adapted)
    assert (
        mean_kl(expected, answer(llm, noise(), **adapted)[1])
        < 1e-4
        < mean_kl(expected, answer(llm, noise())[1])
    )


def test_parts_of_mixed_types_that_end_within_a_panel_are_widened(caplog):
    torch.manual_seed(0)
    ops, scales, x = CpuBackend("portable"), torch.rand(5, 2), torch.randn(3, 32)
    codes = Codes(torch.randint(-8, 8, (5, 32), dtype=torch.int8), scales, None)
    parts = [Coded.of(Form(bits, has_offsets=False), codes) for bits in (4, 8)]
    actual = ops.linear(x, Linear(ops.pack_as("plain", *parts)))
    torch.testing.assert_close(actual, x @ torch.cat(list(map(as_floats, parts))).T, atol=1e-2, rtol=0)
    assert "take 16 bits a weight" in caplog.text
    with pytest.raises(ValueError, match="each of which starts a panel"):
        _native.Matrix([ops.pack_as("plain", part).native for part in parts])
