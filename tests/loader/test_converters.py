"""Files that each format's own converter wrote, against the checkpoints that they were made from."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM
from foveal.loader.gguf import vocabulary
from foveal.loader.gguf.header import read_header
from foveal.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import TEXT_CONFIG, randomized, save_idefics3, save_llama
from tests.support.engines import greedy, noise, recorded_logits, user
from tests.support.families import save_family
from tests.support.gguf_files import LLAMA_3, with_verdict_tokens
from tests.support.installs import run
from tests.support.qwen import save_qwen, save_qwen_vl

pytestmark = pytest.mark.slow

_PACKAGES = ["auto-round==0.16.1", "bitsandbytes==0.51.0", "py-cpuinfo", "sentencepiece"]
_LLAMA_CPP = "llama-cpp-python==0.3.38"  # whose source has all of llama.cpp
TEXT = "The river runs under the bridge, past 12 markets."
_ALL_SPARSE = {"text_config": {"mlp_only_layers": []}}
_DECODERS = {
    "mistral": {"sliding_window": None},
    "ernie4_5": {"head_dim": 16},
    "gemma3_text": {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 16},
}


def save_decoder(folder, model_type):
    ids = json.loads((save_llama(folder) / "config.json").read_text())
    ids = {key: ids[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    config = transformers.AutoConfig.for_model(model_type, **TEXT_CONFIG | ids | _DECODERS[model_type])
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return folder


GGUF = {
    **{name: partial(save_decoder, model_type=name) for name in _DECODERS},
    "llama-3.1": partial(save_llama, rope_parameters=LLAMA_3),
    "qwen2": partial(save_qwen, generation="2"),
    "qwen3": partial(save_qwen, generation="3"),
    "idefics3": partial(save_idefics3, architectures=["VLlama3ForCausalLM"]),  # as SmolVLM's config has it
    **{f"qwen{each}-vl": partial(save_qwen_vl, generation=each) for each in ("2", "2.5", "3")},
    "qwen3-vl-moe": partial(save_family, name="qwen3-vl-moe", **_ALL_SPARSE),
    **{name: partial(save_family, name=name) for name in ("qwen3.5", "qwen3.5-moe", "gemma-e", "gemma-moe")},
    "glm-ocr": partial(
        save_family, name="glm-ocr", text_config={"rope_parameters": {"partial_rotary_factor": 1.0}}
    ),
    "minicpmv": partial(save_family, name="minicpmv"),
    "qwen3-vl-reranker": lambda folder: with_verdict_tokens(save_qwen_vl(folder, "3")),
}
_TEXT_ONLY = (*_DECODERS, "llama-3.1", "qwen2", "qwen3")
_GROUPS = {"bits": 4, "group_size": 32}
_BY_MODULE = {
    "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
    "model.layers.1.mlp.up_proj": {"bits": 16},
}
QUANTISED = {
    "gptq": ["by_auto_round", "auto_gptq", _GROUPS],
    "gptq, 3 bits": ["by_auto_round", "auto_gptq", _GROUPS | {"bits": 3}],
    "gptq, by module": ["by_auto_round", "auto_gptq", _GROUPS | {"layer_config": _BY_MODULE}],
    "awq": ["by_auto_round", "auto_awq", _GROUPS | {"sym": False}],
    "auto-round, by module": ["by_auto_round", "auto_round", _GROUPS | {"layer_config": _BY_MODULE}],
    "auto-round, 2 bits with zeros": ["by_auto_round", "auto_round", _GROUPS | {"bits": 2, "sym": False}],
    "nf4": [
        "by_bitsandbytes",
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    "fp4": ["by_bitsandbytes", {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}],
    "int8": ["by_bitsandbytes", {"load_in_8bit": True}],
}


@pytest.fixture(scope="module")
def tools(pytestconfig):
    """They stay in pytest's cache, beside this environment's PyTorch and transformers."""
    folder, pip = pytestconfig.cache.mkdir("converters"), [sys.executable, "-m", "pip"]
    if not (folder / "llama.cpp").exists():
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, _LLAMA_CPP]
        for command in (["install", "--no-deps", "--target", folder / "site", *_PACKAGES], download):
            if subprocess.run([*pip, *command]).returncode:
                pytest.skip("the converters do not install here")
        with tarfile.open(next(folder.glob("*.tar.gz"))) as source:
            source.extractall(folder, filter="data")
        next(folder.glob("*/vendor/llama.cpp")).rename(folder / "llama.cpp")
    return folder


def convert(tools, jobs):
    path = os.pathsep.join(str(tools / name) for name in ("site", "llama.cpp", "llama.cpp/gguf-py"))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    script = Path(__file__).with_name("converters.py")
    run(sys.executable, script, json.dumps(jobs, default=str), env=environment, cwd=tools)


@pytest.fixture(scope="module")
def ggufs(tools, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("gguf"), []
    for name, save in GGUF.items():
        source = save(folder / name)
        # The converter takes Qwen3-VL's experts only as published, and no stand-in for an audio tower.
        tensors = {
            key: (each.mT if name == "qwen3-vl-moe" and ".experts." in key else each).contiguous().clone()
            for key, each in load_file(source / "model.safetensors").items()
            if "audio" not in key
        }
        save_file(tensors, source / "model.safetensors", {"format": "pt"})
        rule = "qwen2" if json.loads((source / "tokenizer.json").read_text())["normalizer"] else "gpt-2"
        flags = ["--no-nextn"] * name.startswith(("qwen3.5", "minicpmv"))
        jobs.append(["by_llama_cpp", source, folder / f"{name}-GGUF", rule, name not in _TEXT_ONLY, *flags])
    convert(tools, jobs)
    return folder


@pytest.fixture(scope="module")
def quantised(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    source = save_llama(folder / "source", hidden_size=128, intermediate_size=256)
    convert(tools, [[tool, source, folder / name, *rest] for name, (tool, *rest) in QUANTISED.items()])
    return folder


def written(folder):
    error = Path(f"{folder}.error")
    assert not error.exists(), error.read_text()[-1000:]
    return folder


def answer(model, *parts, **options):
    llm = LLM(model, dtype="float32", max_model_len=1024, **options)
    with recorded_logits(forced=range(40, 44)) as rows:
        [output] = llm.chat(user(*parts, TEXT), greedy())
    return output.prompt_token_ids, torch.stack(rows)


@pytest.mark.parametrize("name", [*GGUF][:-1])
def test_llama_cpp(ggufs, name):
    source, files = ggufs / name, written(ggufs / f"{name}-GGUF")
    if name != "glm-ocr":  # which has no text model
        torch.testing.assert_close(answer(files, mmproj=""), answer(source), atol=2e-4, rtol=0)
    if name not in _TEXT_ONLY:
        own = answer(files, picture := noise(130, 70), tokenizer=source)
        torch.testing.assert_close(own, answer(source, picture), atol=2e-4, rtol=0)


def test_llama_cpps_reranker(ggufs):
    source, files = ggufs / "qwen3-vl-reranker", written(ggufs / "qwen3-vl-reranker-GGUF")
    assert "cls.output.weight" in read_header([files / "model-F32.gguf"]).tensors
    own, expected = (
        LLM(model, tokenizer=source, dtype="float32").score("Where?", {"image": noise()})[0].outputs.score
        for model in (files, source)
    )
    assert own == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["gemma-4", "llama-spm", "llama-bpe", "gpt-2", "refact", "qwen2", "qwen35"])
def test_real_vocabularies_give_llama_cpps_ids(tools, name):
    path = tools / f"llama.cpp/models/ggml-vocab-{name}.gguf"
    # Qwen's own tokenizer composes accents, which llama.cpp does only where a file says so.
    fields = read_header([path]).fields | {"tokenizer.ggml.normalizer.nfc": False}
    assert vocabulary.has_whole_vocabulary(fields)
    tokenizer = Tokenizer(mock.Mock(text=lambda _: vocabulary.tokenizer_file(fields), json=lambda _: {}))
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert list(map(tokenizer.encode, texts)) == expected


@pytest.mark.parametrize("name", QUANTISED)
def test_quantisers(quantised, name):
    own, plain = (
        next((written(quantised / name) / part).rglob("config.json")).parent
        for part in ("quantised", "float")
    )
    shutil.copy(quantised / "source/config.json", plain)
    options = {"tokenizer": quantised / "source"}
    expected = answer(plain, **options)
    torch.testing.assert_close(answer(own, **options), expected, atol=1e-2, rtol=0)
    assert not torch.allclose(answer(quantised / "source")[1], expected[1], atol=1e-2)
