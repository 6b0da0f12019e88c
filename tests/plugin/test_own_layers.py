"""A plug-in family with layers of its own gets every feature of the engine, and the right answers."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from foveal import LLM, CheckpointError, LoRARequest
from foveal.layers.layer import FullAttentionSpec
from foveal.ops.backend import Heads, RotaryTable
from foveal.ops.cpu_backend import instruction_sets
from foveal.ops.cuda.graphs import Graphs
from tests.support.checkpoints import tiny_tokenizer
from tests.support.devices import DEVICES, use_triton
from tests.support.engines import bits, greedy, runner_of

WIDTH, INNER, VOCABULARY, EPS = 48, 80, 352, 1e-6
LAYERS = [
    {"kind": "llama"},  # with the config's own heads and table
    {"kind": "cacheless"},
    {"kind": "normed", "heads": [6, 1, 32], "theta": 50.0},
    {"kind": "llama", "heads": [2, 2, 16], "theta": 700.0},
]
DEFAULTS = {"heads": [4, 2, 12], "theta": 10_000.0}
PROMPTS = [
    {"prompt_token_ids": [*range(seed, seed + 3 * length, 3)]} for seed, length in enumerate([37, 2, 20])
]
NATIVE_BOUND = 5e-3  # of a logprob, with 16-bit weights and activations

native = pytest.mark.skipif(not instruction_sets(), reason="there are no native kernels")


class Reference:
    """The model in plain PyTorch, on a whole sequence. It makes up each tensor when it first needs it."""

    def __init__(self):
        self.tensors, self.updates, self._generator = {}, {}, torch.Generator().manual_seed(0)

    def random(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def tensor(self, name, *shape, scale=0.1, mean=0):
        if name not in self.tensors:
            self.tensors[name] = self.random(*shape) * scale + mean
        return self.tensors[name]

    def linear(self, name, x, outputs, bias=False):
        weight = self.tensor(f"{name}.weight", outputs, x.shape[1], scale=x.shape[1] ** -0.5)
        y = x @ (weight + self.updates.get(name, 0)).T
        return y + self.tensor(f"{name}.bias", outputs) if bias else y

    def norm(self, name, x):
        scale = self.tensor(f"{name}.weight", x.shape[1], mean=1)
        return x / (x.square().mean(1, keepdim=True) + EPS).sqrt() * scale

    def attend(self, names, x, bias, heads, theta, kind):
        *counts, dim = heads
        q, k, v = (
            self.linear(name, x, count * dim, bias).view(len(x), count, dim).transpose(0, 1)
            for name, count in zip(names, [*counts, counts[1]], strict=True)
        )
        angles = torch.arange(len(x))[:, None] / theta ** (torch.arange(0, dim, 2) / dim)
        q, k = (torch.complex(*each.chunk(2, dim=2)) * (1j * angles).exp() for each in (q, k))
        q, k = (torch.cat([each.real, each.imag], dim=2) for each in (q, k))
        k, v = (each.repeat_interleave(counts[0] // counts[1], dim=0) for each in (k, v))
        scores = q @ k.mT / dim**0.5 + torch.full((len(x), len(x)), -torch.inf).triu(1)
        return (scores.softmax(2) @ v).transpose(0, 1).flatten(1)

    def layer(self, at, x, settings):
        if settings["kind"] == "normed":
            y = self.norm(f"{at}.mixer.norm", x - x.mean(1, keepdim=True))
            y = y + self.tensor(f"{at}.mixer.norm.bias", WIDTH)
            y = self.attend([f"{at}.mixer.{name}" for name in "qkv"], y, True, **settings)
            x = x + self.linear(f"{at}.mixer.out", self.norm(f"{at}.mixer.inner_norm", y), WIDTH)
            y = self.linear(f"{at}.ff.first", self.norm(f"{at}.ff.norm", x), INNER, bias=True)
            return x + self.linear(f"{at}.ff.last", functional.gelu(y), WIDTH, bias=True)
        if settings["kind"] == "cacheless":
            y = self.norm(f"{at}.mixer.norm", x)
            gate, up = (self.linear(f"{at}.mixer.{name}", y, WIDTH) for name in "ab")
            x = x + functional.silu(gate) * up
        else:
            names = [f"{at}.self_attn.{name}_proj" for name in "qkv"]
            y = self.attend(names, self.norm(f"{at}.input_layernorm", x), False, **DEFAULTS | settings)
            x = x + self.linear(f"{at}.self_attn.o_proj", y, WIDTH)
        y = self.norm(f"{at}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{at}.mlp.{name}_proj", y, INNER) for name in ("gate", "up"))
        return x + self.linear(f"{at}.mlp.down_proj", functional.silu(gate) * up, WIDTH)

    def logprobs(self, token_ids):
        x = self.tensor("model.embed_tokens.weight", VOCABULARY, WIDTH, scale=1)[token_ids]
        for index, settings in enumerate(LAYERS):
            x = self.layer(f"model.layers.{index}", x, settings)
        return self.linear("lm_head", self.norm("model.norm", x), VOCABULARY).log_softmax(1)

    def error(self, output):
        """The largest among an answer's logprobs."""
        [answer], prompt = output.outputs, output.prompt_token_ids
        rows = self.logprobs([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
        pairs = zip(answer.logprobs, rows, strict=True)
        return max(abs(entry.logprob - row[key]) for given, row in pairs for key, entry in given.items())


@pytest.fixture(scope="module")
def reference():
    reference = Reference()
    reference.logprobs([0])
    return reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference):
    folder = tmp_path_factory.mktemp("egret")
    tiny_tokenizer(["<|end|>"], eos_token="<|end|>").save_pretrained(folder)
    save_file(reference.tensors, folder / "model.safetensors")
    config = {
        "architectures": ["EgretForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "vocab_size": VOCABULARY,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": len(LAYERS),
        "layers": LAYERS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, reference):
    """An adapter on every linear layer, and the reference with its updates."""
    folder, twin, saved = tmp_path_factory.mktemp("adapter"), Reference(), {}
    twin.tensors = reference.tensors
    for name, weight in reference.tensors.items():
        if weight.ndim == 2 and "embed" not in name:
            name = name.removesuffix(".weight")
            a, b = twin.random(4, weight.shape[1]) * 0.1, twin.random(len(weight), 4) * 0.1
            saved |= {
                f"base_model.model.{name}.lora_A.weight": a,
                f"base_model.model.{name}.lora_B.weight": b,
            }
            twin.updates[name] = 2 * b @ a
    save_file(saved, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    return LoRARequest("egret", 1, folder), twin


@pytest.fixture(scope="module")
def ask(adapted):
    """Answers to all the prompts in one batch, the first of them with the adapter."""
    return lambda llm: llm.generate(PROMPTS, greedy(), lora_request=[adapted[0], None, None])


@pytest.fixture(scope="module")
def error_of(reference, adapted):
    references = [adapted[1], reference, reference]
    return lambda outputs: max(each.error(output) for each, output in zip(references, outputs, strict=True))


@pytest.fixture(scope="module")
def one_by_one(folder, adapted):
    """Each prompt alone and whole, op by op."""
    llm = LLM(folder, enforce_eager=True)
    adapters = zip(PROMPTS, [adapted[0], None, None], strict=True)
    return [llm.generate(prompt, greedy(), lora_request=adapter)[0] for prompt, adapter in adapters]


def test_float32_matches_the_reference(folder, ask, error_of, reference):
    outputs = ask(LLM(folder, dtype="float32", max_num_batched_tokens=16))
    assert error_of(outputs) < 1e-4
    assert reference.error(outputs[0]) > 0.1  # so the adapter matters


@native
def test_the_native_kernels_match_the_reference(one_by_one, error_of):
    assert error_of(one_by_one) < NATIVE_BOUND


@native
@pytest.mark.parametrize("chunk", [7, 256])
def test_batches_chunks_hits_and_the_replay_change_no_bit(folder, ask, one_by_one, chunk, caplog):
    llm = LLM(folder, max_num_batched_tokens=chunk, max_num_seqs=3)
    with mock.patch("egret_family.NormedAttention.__call__", side_effect=AssertionError("not replayed")):
        first, again = ask(llm), ask(llm)
    assert [*map(bits, first)] == [*map(bits, again)] == [*map(bits, one_by_one)]
    assert [output.num_cached_tokens for output in again] == [32, 0, 16]
    assert not caplog.messages


@native
def test_two_pipeline_stages_change_no_bit(folder, ask, one_by_one):
    with LLM(folder, pipeline_parallel_size=2, max_num_batched_tokens=16, max_num_seqs=3) as llm:
        assert [*map(bits, ask(llm))] == [*map(bits, one_by_one)]


def test_tensor_ranks_divide_the_shared_blocks_and_repeat_the_others(folder, ask, error_of):
    with LLM(folder, tensor_parallel_size=2, dtype="float32") as llm:
        assert error_of(ask(llm)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_the_cuda_back_end_replays_its_graphs(device, folder, reference, adapted, monkeypatch):
    use_triton(monkeypatch)
    llm = LLM(folder, kv_cache_memory_bytes=1 << 22, max_model_len=64, max_num_batched_tokens=32)
    bound = max(1e-4, 20 * torch.finfo(runner_of(llm)._ops.dtype).eps)
    replays, run = [], Graphs.run

    def counted(graphs, key, work):
        replays.append(key in graphs._replays)
        run(graphs, key, work)

    monkeypatch.setattr(Graphs, "run", counted)
    assert max(map(reference.error, llm.generate(PROMPTS, greedy(3)))) < bound
    assert all(replays) if device == "cuda" else any(replays)  # a GPU captures at the start
    assert len(replays) >= 4
    assert adapted[1].error(llm.generate(PROMPTS[1], greedy(1), lora_request=adapted[0])[0]) < bound


def test_the_cache_is_sized_layer_by_layer(folder):
    llm = LLM(folder, dtype="float32", kv_cache_memory_bytes=1 << 22)
    values_a_token = 2 * (2 * 12 + 1 * 32 + 2 * 16) + WIDTH  # keys and values, and the final hidden state
    slots = (1 << 22) // (16 * 4 * values_a_token) * 16
    shapes = [cache if cache is None else cache.shape for cache in runner_of(llm)._caches]
    assert shapes == [(slots, 2, 2, 12), None, (slots, 2, 1, 32), (slots, 2, 2, 16)]


@native
def test_a_mixer_that_cannot_be_recorded_runs_op_by_op(folder, ask, error_of, monkeypatch, caplog):
    from egret_family import NormedAttention

    attend = NormedAttention.__call__

    def adding_in_place(self, ops, x, batch, cache, residual):
        y = attend(self, ops, x, batch, cache, None)
        y += residual
        return y

    monkeypatch.setattr(NormedAttention, "__call__", adding_in_place)
    assert error_of(ask(LLM(folder))) < NATIVE_BOUND
    assert "uses PyTorch's torch.Tensor.add_. So the decoder runs op by op" in caplog.text


def test_layers_that_contradict_their_config_are_refused(folder):
    with pytest.raises(CheckpointError, match="has 5 layers, but 4 are listed"):
        LLM(folder, hf_overrides={"num_hidden_layers": 5})
    with pytest.raises(ValueError, match="heads of 8 cannot turn heads of 16"):
        FullAttentionSpec(Heads(2, 2, 16), RotaryTable(torch.ones(4), torch.zeros(4).long()))
