"""Safetensors checkpoints with the habits of the tools that publish them."""

import json
import os
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, CheckpointError, EngineError, LoRARequest
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.loader.safetensors.quantization import quantization_of
from foveal.loader.tensors import OpenFiles
from foveal.ops.coded import as_floats
from foveal.ops.torch_backend import TorchBackend
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_llama
from tests.support.engines import bits, greedy, recorded_logits
from tests.support.families import save_family
from tests.support.gguf_files import Converted
from tests.support.quantized import by_layout, encoded_fp8
from tests.support.shared import shared_file

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
_WIDE = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
_SIZES = {
    "qwen3-vl-moe": {"text_config": _WIDE, "vision_config": {"out_hidden_size": 64}},
    "gemma-moe": {"text_config": _WIDE},
}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    @cache
    def source_of(name):
        folder = tmp_path_factory.mktemp("source")
        if name == "llama":
            return save_llama(folder, hidden_size=64, intermediate_size=96)
        return save_family(folder, name, **_SIZES.get(name, {}))

    return source_of


def logits(folder, **options):
    llm = LLM(folder, dtype="float32", max_model_len=256, **options)
    with recorded_logits() as rows:
        llm.generate("The river runs under the bridge.", greedy(1))
    return rows[0]


def assert_same(folder, plain):
    torch.testing.assert_close(logits(folder), logits(plain), atol=1e-4, rtol=0)


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def saved(source, folder, tensors, **settings):
    shutil.copytree(source, folder)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | settings)
    )
    return folder


def test_qwens_own_gptq_settings(source_of, tmp_path):
    file = shared_file("faults/published/Qwen3.5-GPTQ-Int4.quantization_config.json")
    settings = json.loads(file.read_text()) | {"zero_less": 0}
    assert_same(*by_layout(source_of("llama"), tmp_path, settings, lambda name: ".mlp." in name))


def test_zeros_that_contradict_symmetry_are_refused(source_of, tmp_path):
    with pytest.raises(CheckpointError, match="says that the weights are symmetric"):
        LLM(by_layout(source_of("llama"), tmp_path, GPTQ | {"zero_less": 2})[0])


def test_settings_in_a_file_of_their_own(source_of, tmp_path):
    quantised, plain = by_layout(source_of("llama"), tmp_path, GPTQ)
    shutil.copy(plain / "config.json", quantised)
    (quantised / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    assert_same(quantised, plain)


def test_a_spare_bias_counts_only_if_it_is_not_zero(source_of, tmp_path):
    quantised, plain = by_layout(source_of("llama"), tmp_path, GPTQ)
    tensors = tensors_of(quantised)
    for name in [name for name in tensors if name.endswith("qweight")]:
        tensors[name.replace("qweight", "bias")] = torch.zeros(tensors[name].shape[1], dtype=torch.float16)
    assert_same(saved(quantised, tmp_path / "zeros", tensors), plain)
    tensors["model.layers.1.mlp.up_proj.bias"][-1] = 1
    with pytest.raises(
        CheckpointError, match=r"no place for the tensors model\.layers\.1\.mlp\.up_proj\.bias\."
    ):
        LLM(saved(quantised, tmp_path / "one", tensors))


def test_a_header_is_parsed_once_however_many_matrices_it_lists(source_of, tmp_path):
    parts = {
        "weight_packed": torch.ones(8, 4, dtype=torch.int32),
        "weight_scale": torch.ones(8, 1),
        "weight_shape": torch.tensor([8, 32]),
    }
    tensors = {f"{index}.{end}": part.clone() for index in range(1028) for end, part in parts.items()}
    scheme = {"format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 32}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    folder = saved(source_of("llama"), tmp_path / "many", tensors, quantization_config=settings)
    with mock.patch("json.loads", side_effect=json.loads) as parse:
        matrices, files = SafetensorsCheckpoint(str(folder)).tensors(), OpenFiles()
        assert [as_floats(each.read(files)).shape for each in matrices.values()] == [(8, 32)] * 1028
    assert sum(len(call.args[0]) > 100_000 for call in parse.call_args_list) == 1


def _stacks(source):
    """The checkpoint's tensors without its experts, and those as [experts, outputs, inputs]."""
    tensors = {name: each for name, each in tensors_of(source).items() if ".experts." not in name}
    state = transformers.AutoModelForImageTextToText.from_pretrained(source).state_dict()
    return tensors, {name: each for name, each in state.items() if ".experts." in name}


@pytest.mark.parametrize("is_swapped", [False, True])
def test_stacked_experts_in_fp8(source_of, tmp_path, is_swapped):
    source, generator = source_of("qwen3-vl-moe"), torch.Generator().manual_seed(0)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    tensors, stacks = _stacks(source)
    plain = dict(tensors)
    for name, stack in stacks.items():
        parts, floats = zip(
            *(encoded_fp8(each.T if is_swapped else each, settings, generator) for each in stack), strict=True
        )
        plain[name] = torch.stack(floats)
        for end in parts[0]:
            tensors[name + end.removeprefix("weight")] = torch.stack([each[end] for each in parts])
    assert_same(
        saved(source, tmp_path / "fp8", tensors, quantization_config=settings),
        saved(source, tmp_path / "plain", plain),
    )


def test_stacked_experts_as_compressed_tensors_packs_them(source_of, tmp_path):
    from compressed_tensors.compressors import pack_to_int32

    tensors, stacks = _stacks(source := source_of("gemma-moe"))
    plain = dict(tensors)
    for name, stack in stacks.items():
        groups = stack.unflatten(2, (-1, 16))
        scales = groups.abs().amax(3, keepdim=True) / 7
        codes = (groups / scales).round()
        plain[name] = (codes * scales).flatten(2)
        packed = [pack_to_int32(each, 4) for each in codes.flatten(2).to(torch.int8)]
        tensors |= {f"{name}_packed": torch.stack(packed), f"{name}_scale": scales[..., 0]}
    scheme = {"format": "pack-quantized", "weights": {"num_bits": 4, "group_size": 16}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    assert_same(
        saved(source, tmp_path / "packed", tensors, quantization_config=settings),
        saved(source, tmp_path / "plain", plain),
    )


def test_nvfp4_as_modelopt_stores_it(source_of, tmp_path):
    tensors, generator = tensors_of(source := source_of("llama")), torch.Generator().manual_seed(0)
    plain, values = dict(tensors), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in plain if ".mlp." in name]:
        codes = torch.randint(16, plain[name].shape, generator=generator)
        scales = (1 + torch.rand(len(codes), codes.shape[1] // 16, generator=generator)).to(
            torch.float8_e4m3fn
        )
        plain[name] = torch.cat([values, -values])[codes] * scales.float().repeat_interleave(16, 1) / 32
        tensors[name] = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
        tensors |= {f"{name}_scale": scales, f"{name}_scale_2": torch.tensor(1 / 32)}
        tensors[name.replace("weight", "input_scale")] = torch.tensor(1.0)
    folder = saved(source, tmp_path / "fp4", tensors)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same(folder, saved(source, tmp_path / "plain", plain))


@pytest.mark.parametrize("name", ["Gemma-4-26B-A4B-NVFP4", "MiniCPM-V-4.6-AWQ"])
def test_published_settings_are_read(name):
    settings = SafetensorsCheckpoint(str(shared_file(f"checkpoints/{name}"))).quantization_config
    assert quantization_of(settings).schemes[0].bits == 4


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("task", ["ConditionalGeneration", "CausalLM"])
def test_names_as_older_transformers_saved_them(source_of, tmp_path, repeats, task):
    source, prefix = source_of("qwen3.5"), "model." + "language_model." * repeats
    tensors = {
        name.replace("model.language_model.", prefix).replace("model.visual.", f"{prefix}visual."): each
        for name, each in tensors_of(source).items()
    }
    assert_same(saved(source, tmp_path / "tuned", tensors, architectures=[f"Qwen3_5For{task}"]), source)


@pytest.mark.parametrize(
    ("family", "architecture"), [("gemma-moe", "Gemma4ForCausalLM"), ("qwen3-vl-moe", "Qwen3MoeForCausalLM")]
)
def test_a_text_model_leaves_a_tower_out(source_of, tmp_path, family, architecture):
    source = source_of(family)
    text = json.loads((source / "config.json").read_text())["text_config"] | {"norm_topk_prob": True}
    folder = saved(
        source, tmp_path / "text", tensors_of(source), architectures=[architecture], text_config=text
    )
    assert_same(folder, source)


def _in_format(source, folder, kind):
    """The model's name, and its file of weights."""
    if kind == "gguf":
        return (path := Converted(source, lambda name: "Q8_0").save(folder)), path
    return shutil.copytree(source, folder), folder / "model.safetensors"


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_download_that_left_zeros_is_refused(source_of, tmp_path, kind):
    model, file = _in_format(source_of("llama"), tmp_path / "model", kind)
    whole = file.read_bytes()
    for first, last in [(0.5, 1), (0.9, 1), (0.98, 1), (0.5, 0.8)]:
        start, end = int(first * len(whole)), int(last * len(whole))
        file.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
        with pytest.raises(CheckpointError, match=r"has only zeros where .* Download it again"):
            LLM(model)


def test_the_zeros_of_a_sound_checkpoint_are_no_damage(source_of, tmp_path):
    tensors = tensors_of(source := source_of("llama"))
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name][-8:] = 0  # rows that pad the vocabulary
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.0.{name}.weight"].zero_()  # a layer that a merge has turned off
    assert logits(saved(source, tmp_path / "merged", tensors)).any()


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_file_that_changes_while_it_is_served(source_of, tmp_path, kind):
    model, file = _in_format(source := source_of("gemma-e"), tmp_path / "model", kind)
    whole, options = (
        file.read_bytes(),
        {"tokenizer": source, "max_model_len": 256, "enable_prefix_caching": False},
    )
    for change in (lambda: file.write_bytes(whole[::-1]), lambda: os.truncate(file, 100)):
        llm = LLM(model, **options)
        change()
        with pytest.raises(EngineError, match="have changed on disk"):
            llm.generate("Hi", greedy(1))
        file.write_bytes(whole)
    llm = LLM(model, **options)
    expected = bits(llm.generate("Hi", greedy())[0])
    file.unlink()  # which, like a new file under its name, leaves the open one as it is
    assert bits(llm.generate("Hi", greedy())[0]) == expected


def test_a_file_that_changes_while_it_loads(source_of, tmp_path):
    folder, pack = shutil.copytree(source_of("llama"), tmp_path / "model"), TorchBackend.pack

    def writing(ops, *parts):
        os.utime(folder / "model.safetensors", (1, 1))
        return pack(ops, *parts)

    with (
        mock.patch.object(TorchBackend, "pack", writing),
        pytest.raises(CheckpointError, match="changed on disk"),
    ):
        logits(folder)


def test_an_adapter_in_the_models_folder_applies_as_in_transformers(source_of, tmp_path):
    folder = shutil.copytree(source := source_of("llama"), tmp_path / "model")
    for place, modules in ((folder, ["q_proj", "down_proj"]), (tmp_path / "other", ["v_proj"])):
        save_adapter(transformers.AutoModelForCausalLM.from_pretrained(source), place, modules)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        "The river runs under the bridge.", return_tensors="pt"
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(**ids).logits[0, -1]
    torch.testing.assert_close(logits(folder), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(expected, logits(source), atol=1e-2)
    assert torch.equal(logits(folder, enable_lora=False), logits(source))
    other = LoRARequest("other", 1, tmp_path / "other")
    assert bits(LLM(folder).generate("Hi", greedy(), lora_request=other)[0]) == bits(
        LLM(source).generate("Hi", greedy(), lora_request=other)[0]
    )
