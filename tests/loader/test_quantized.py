"""Published quantised formats against the float32 model of their dequantised weights."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, CheckpointError, LoRARequest
from foveal.ops.coded import form_of
from foveal.ops.cpu_backend import CpuBackend
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_llama
from tests.support.engines import bits, greedy, mean_kl, recorded_logits
from tests.support.families import save_family
from tests.support.quantized import by_compressed_tensors, by_layout

PROMPT = "The river runs under the bridge, past the market."
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP4, FP8 = GROUPS | {"type": "float"}, torch.float8_e4m3fn
PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
# Each with its writer, and whether its codes are kept.
FORMATS = {
    "awq": (by_layout, [AWQ], True),
    "gptq": (by_layout, [GPTQ], True),
    "gptq_v2, by row": (by_layout, [GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}], True),
    "gptq, 8 bits": (by_layout, [GPTQ | {"bits": 8, "sym": True}], True),
    "gptq, 8 bits with zeros": (by_layout, [GPTQ | {"bits": 8}], True),
    "gptq, reordered": (by_layout, [GPTQ | {"desc_act": True, "group_size": 32}], False),
    "gptq, 2 bits": (by_layout, [GPTQ | {"bits": 2, "sym": True}], True),
    "gptq, with the middle code as its zero": (by_layout, [GPTQ | {"sym": True, "zero_less": 0}], True),
    "gptq_v2, with that code less one": (
        by_layout,
        [GPTQ | {"sym": True, "checkpoint_format": "gptq_v2", "zero_less": 1}],
        True,
    ),
    "auto-round": (
        by_layout,
        [GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}],
        True,
    ),
    "gptq, with bits by module": (
        by_layout,
        [GPTQ | {"dynamic": {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 32}, "-:.*visual.*": {}}}],
        True,
    ),
    "block fp8": (by_layout, [{"quant_method": "fp8", "weight_block_size": [48, 128]}], False),
    "w4a16": (by_compressed_tensors, [GROUPS], True),
    "w4a16 with zeros": (by_compressed_tensors, [GROUPS | {"symmetric": False}], True),
    "w4a16, small groups": (by_compressed_tensors, [GROUPS | {"group_size": 16}], True),
    "w4a16, smaller groups": (by_compressed_tensors, [GROUPS | {"group_size": 8}], False),
    "w3a16": (by_compressed_tensors, [GROUPS | {"num_bits": 3}], True),
    "nvfp4": (
        by_compressed_tensors,
        [FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": FP8}],
        True,
    ),
    "mxfp4": (by_compressed_tensors, [FP4 | {"scale_dtype": torch.uint8}], True),
    "w8a16": (by_compressed_tensors, [GROUPS | {"num_bits": 8}], True),
    "w8a8": (by_compressed_tensors, [{"num_bits": 8, "strategy": "channel"}, PER_TOKEN], True),
    "fp8": (
        by_compressed_tensors,
        [{"type": "float", "strategy": "channel"}, PER_TOKEN | {"type": "float"}],
        False,
    ),
    "fp8, by tensor": (by_compressed_tensors, [{"type": "float"}, {"type": "float"}], False),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_llama(
        tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=320, attention_bias=True
    )


@pytest.fixture
def awq(source, tmp_path):
    return by_layout(source, tmp_path, AWQ)


def logits_of(llm, **options):
    with recorded_logits(forced=range(40, 48)) as rows:
        llm.generate(PROMPT, greedy(8), **options)
    return torch.stack(rows)


def coded_layers(folder, **options):
    with mock.patch.object(CpuBackend, "pack_as", autospec=True, side_effect=CpuBackend.pack_as) as pack:
        llm = LLM(folder, max_model_len=256, **options)
    return llm, sum(any(map(form_of, call.args[2:])) for call in pack.call_args_list)


@pytest.mark.parametrize("name", FORMATS)
def test_equals_its_dequantised_weights(source, tmp_path, name, caplog):
    write, settings, is_kept = FORMATS[name]
    quantised, plain = write(source, tmp_path, *settings)
    expected, (llm, coded) = logits_of(LLM(plain, dtype="float32")), coded_layers(quantised)
    assert mean_kl(expected, logits_of(llm)) < 1e-4
    torch.testing.assert_close(logits_of(LLM(quantised, dtype="float32")), expected, atol=1e-4, rtol=0)
    assert (coded, "are widened as they load" in caplog.text) == (10 * is_kept, not is_kept)


def test_awq_is_read_as_compressed_tensors_reads_it(awq):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    stored, plain = (load_file(folder / "model.safetensors") for folder in awq)
    qweight, qzeros, scales = (
        stored[f"model.layers.0.mlp.down_proj.{end}"] for end in ("qweight", "qzeros", "scales")
    )
    codes, zeros = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(qweight, qzeros, 4), 4)
    weight = ((codes & 15) - (zeros & 15).repeat_interleave(32, 0)) * scales.float().repeat_interleave(32, 0)
    assert torch.equal(weight.T, plain["model.layers.0.mlp.down_proj.weight"])


def test_recurrent_layers_and_experts_keep_their_codes(tmp_path, caplog):
    source = save_family(tmp_path / "source", "qwen3.5-moe")
    tensors = load_file(source / "model.safetensors")
    assert any(name.endswith("experts.0.up_proj.weight") for name in tensors)

    def chosen(name):
        return "proj" in name and "visual" not in name and not any(size % 8 for size in tensors[name].shape)

    quantised, plain = by_layout(source, tmp_path, AWQ | {"group_size": -1}, chosen)
    llm, coded = coded_layers(quantised)
    assert mean_kl(logits_of(LLM(plain, dtype="float32", max_model_len=256)), logits_of(llm)) < 1e-4
    assert (coded, "16 bits a weight" in caplog.text) == (4 * (2 + 8 * 3), False)


def test_no_batch_or_chunk_changes_a_bit(awq):
    prompts = [PROMPT * 3, "Hi", PROMPT]
    together = LLM(awq[0]).generate(prompts, greedy(6))
    apart = LLM(awq[0], max_num_seqs=1, max_num_batched_tokens=5).generate(prompts, greedy(6))
    assert list(map(bits, together)) == list(map(bits, apart))


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_applies(awq, tmp_path, use_dora):
    model = transformers.AutoModelForCausalLM.from_pretrained(awq[1])
    save_adapter(model, tmp_path / "adapter", ["q_proj", "down_proj"], use_dora=use_dora)
    adapted = {"lora_request": LoRARequest("a", 1, tmp_path / "adapter")}
    expected, llm = logits_of(LLM(awq[1], dtype="float32"), **adapted), LLM(awq[0])
    assert mean_kl(expected, logits_of(llm, **adapted)) < 1e-4 < mean_kl(expected, logits_of(llm))


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({"quant_method": "hqq"}, {}, "quant_method 'hqq', which is not supported"),
        ({"version": "gemv"}, {}, "version 'gemv'"),
        ({"group_size": 16}, {}, r"is \[.*\], but quantization_config implies"),
        ({"quant_method": "gptq"}, {}, "quantization_config implies"),
        ({}, {"qzeros": None}, "down_proj lacks its zeros"),
        ({}, {"qweight": torch.zeros(320, 8)}, "is F32, but its format has I32"),
        ({}, {"other": torch.zeros(2).to(torch.float8_e4m3fn)}, "is FP8, but has no scale"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "marlin-24",
                "config_groups": {"a": {}},
            },
            {},
            "format 'marlin-24'",
        ),
    ],
)
def test_a_mismatch_is_refused_before_anything_is_packed(awq, settings, changes, cause):
    folder, prefix = awq[0], "model.layers.1.mlp.down_proj."
    tensors = load_file(folder / "model.safetensors") | {prefix + end: new for end, new in changes.items()}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "new")
    (folder / "new").rename(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": AWQ | settings}
    (folder / "config.json").write_text(json.dumps(config))
    with (
        mock.patch.object(CpuBackend, "pack", side_effect=AssertionError),
        pytest.raises(CheckpointError, match=cause),
    ):
        LLM(folder)
