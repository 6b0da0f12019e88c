"""The engine's features on ranks. Stages change no bit, so most are held against one process exactly."""

import pickle
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, ConfigError, EngineError, LoRARequest, SamplingParams, StructuredOutputsParams
from foveal.core.units import Unit
from foveal.distributed.rank import _on_this_machine
from foveal.layers.shard import Shard
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.models.registry import family_of
from foveal.ops.torch_backend import TorchBackend
from foveal.options.engine import EngineConfig
from foveal.worker.loading import load_model
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_llama
from tests.support.engines import add, bits, greedy, ledger, noise, user
from tests.support.files import write_files
from tests.support.ranks import BOTH, PIPELINE, TENSOR, Yardstick, host_of, pointer

pytestmark = pytest.mark.usefixtures("_forked_launchers")

OPTIONS = {"heads": {"pointer": pointer, "broken": "tests.support.ranks:broken"}, "max_loras": 1}
PHOTO = user(noise(), "What is this?")


@pytest.fixture(scope="module")
def one(tiny_smolvlm):
    return LLM(tiny_smolvlm, **OPTIONS)


@pytest.fixture(scope="module")
def staged(tiny_smolvlm, _forked_launchers):
    with LLM(tiny_smolvlm, **OPTIONS, **PIPELINE) as llm:
        yield llm


@pytest.fixture(scope="module")
def adapters(tiny_smolvlm, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm)
        save_adapter(model, folder, "all-linear", seed=seed)
    return [LoRARequest("adapter", 1, folder) for folder in folders]


@contextmanager
def recorded_orders(llm):
    """Each with its rank, as that rank reads it."""
    orders, call = [], host_of(llm).call

    def record(rank, message):
        orders.append((rank, pickle.loads(message)[1][0]))
        return call(rank, message)

    with mock.patch.object(host_of(llm), "call", record):
        yield orders


def readouts(llm, adapter):
    tasks = ("token_embed", "embed", "pointer")
    tensors = [llm.encode(PHOTO, pooling_task=t, lora_request=adapter)[0].outputs.data for t in tasks]
    [output] = llm.chat(PHOTO, greedy(1, prompt_logprobs=0), lora_request=adapter)
    scores = [
        row[key].logprob
        for row, key in zip(output.prompt_logprobs, output.prompt_token_ids, strict=True)
        if row
    ]
    return torch.cat([*(tensor.flatten() for tensor in tensors), torch.tensor(scores)])


def test_hidden_states_heads_and_prompt_logprobs(tiny_smolvlm, staged, adapters):
    yardstick = Yardstick(tiny_smolvlm, partial(readouts, adapter=adapters[0]), **OPTIONS)
    yardstick.check(staged)
    with LLM(tiny_smolvlm, **OPTIONS, **BOTH) as llm:
        yardstick.check(llm)


def test_structured_outputs_and_seeds(one, staged):
    grammar = StructuredOutputsParams(regex="[a-f]{3}[0-9]{4}")
    params = greedy(12, temperature=1, seed=3, n=3, ignore_eos=False, structured_outputs=grammar)
    [output] = staged.chat(PHOTO, params)
    assert bits(output) == bits(one.chat(PHOTO, params)[0])
    assert all(len(answer.text) == 7 and answer.text[3:].isdigit() for answer in output.outputs)


def test_sampling_params_of_a_class_that_ranks_cannot_import(one, staged):
    class Own(SamplingParams):
        pass

    params = Own(seed=1, top_k=9, repetition_penalty=1.5, logprobs=2)
    assert bits(staged.generate("Hi", params)[0]) == bits(one.generate("Hi", params)[0])


def test_image_embeds_go_both_ways(one, staged, adapters):
    ours, theirs = (llm.image_embeds(noise(), lora_request=adapters[1]) for llm in (staged, one))
    assert torch.equal(ours["image_embeds"], theirs["image_embeds"])
    messages = user({"type": "image_embeds", "image_embeds": ours}, "What?")
    assert bits(staged.chat(messages, greedy())[0]) == bits(one.chat(messages, greedy())[0])


def test_a_failing_image_embeds_costs_only_its_own_call(one, staged):
    too_many_rows = Unit.of(np.zeros((1, 32, 32, 3), np.uint8), 99, 1)
    for llm in (one, staged):
        with pytest.raises(EngineError, match=r"^Encoding media failed"):
            llm._engine._core.executor.encode(too_many_rows)
    assert torch.equal(*(llm.image_embeds(noise())["image_embeds"] for llm in (staged, one)))


def test_a_remote_rank_takes_the_engines_commit_offline_too(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", mock.Mock(side_effect=OSError))
    ours, newer = "a" * 40, "b" * 40
    files = {"refs/main": newer, **{f"snapshots/{commit}/config.json": "{}" for commit in (ours, newer)}}
    write_files(tmp_path / "models--owls--tiny", files)
    engines = mock.Mock(folder=tmp_path / "elsewhere/snapshots" / ours)
    assert _on_this_machine(engines, EngineConfig(model="owls/tiny")).folder.name == ours


def test_a_failing_head_costs_only_its_own_request(one, staged):
    with pytest.raises(EngineError, match=r"the head 'broken' raised.*planted"):
        staged.encode("Hi", pooling_task="broken")
    assert bits(staged.chat(PHOTO, greedy())[0]) == bits(one.chat(PHOTO, greedy())[0])


def test_rows_that_are_not_finite_cost_only_their_own_request(tmp_path):
    file = save_llama(tmp_path) / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    tensors["model.embed_tokens.weight"][7] = torch.nan
    save_file(tensors, file)
    prompts = [{"prompt_token_ids": ids} for ids in ([5, 6], [5, 7], [8], [9])]
    with LLM(tmp_path, **BOTH) as llm:
        with pytest.raises(EngineError, match=r"prompts\[1\].*not finite.*3 others finished") as caught:
            llm.generate(prompts, greedy(1))
        assert bits(caught.value.results[0]) == bits(llm.generate(prompts[0], greedy(1))[0])


def test_stages_have_different_steps_at_once(staged):
    core = staged._engine._core
    requests = [add(staged, user(text), greedy(6)) for text in "ab"]
    for turn in range(11):
        assert (core.step(), len(core._flights)) == ([requests[turn % 2]], 1)
    assert (core.step(), core.is_busy) == ([requests[1]], False)


def test_preemption_and_eviction_in_flight(tiny_smolvlm, one):
    conversations = [user(noise(32, 32, seed % 3), str(seed)) for seed in range(6)]
    arguments = {"sampling_params": greedy(60), "mm_processor_kwargs": {"do_image_splitting": False}}
    tight = {"kv_cache_memory_bytes": 100_000, "mm_processor_cache_gb": 0}
    with LLM(tiny_smolvlm, **tight, **PIPELINE) as llm:
        outputs = llm.chat(conversations, **arguments)
        assert ledger(llm) == (0, 0, 0)
    assert any(output.metrics.num_preemptions for output in outputs)
    assert list(map(bits, outputs)) == list(map(bits, one.chat(conversations, **arguments)))


def test_an_interrupt_with_steps_in_flight_leaves_the_engine_usable(one, staged):
    core, conversations = staged._engine._core, [user(noise(seed=11)), user("Hi"), user("Ho")]
    execute, steps = core._execute, []

    def interrupt_the_third(step):
        steps.append(execute(step))
        if len(steps) == 3:
            raise KeyboardInterrupt
        return steps[-1]

    with mock.patch.object(core, "_execute", interrupt_the_third), pytest.raises(KeyboardInterrupt):
        staged.chat(conversations, greedy())
    assert ledger(staged) == (0, 0, 0)
    ours, theirs = (list(map(bits, llm.chat(conversations, greedy()))) for llm in (staged, one))
    assert ours == theirs


def test_units_are_divided_and_resumed_and_their_pixels_cross_once(one, staged, monkeypatch):
    monkeypatch.setattr("foveal.engine.core.STEP_SECONDS", 1e-12)
    core, messages = staged._engine._core, user(noise(seed=21), "What?")
    with recorded_orders(staged) as orders:
        _, photo = add(staged, user("Hi"), greedy(30)), add(staged, messages, greedy())
        while core.is_busy:
            core.step(paced=True)
    units = len(photo.prepared.prompt.spans)
    sent = Counter(rank for rank, order in orders for _ in order.step.encode)
    assert sent == {0: -(-units // 2), 1: units // 2}
    assert {rank for rank, order in orders if order.resume} == {0, 1}
    assert sum(len(order.rows) for _, order in orders) == sent[1]
    assert bits(photo.take()) == bits(one.chat(messages, greedy())[0])


def test_an_adapter_crosses_once_and_is_dropped_with_the_engines_own(staged, adapters):
    staged.reset_mm_cache()  # its units hold their adapters
    staged.chat(user("Hi"), greedy(), lora_request=adapters[1])
    with recorded_orders(staged) as orders:
        staged.chat(user(noise(seed=31)), greedy(), lora_request=adapters[0])
    own = [order for rank, order in orders if rank == 1]
    assert [sum(len(getattr(order.adapters, kind)) for order in own) for kind in ("new", "dropped")] == [1, 1]
    carried = [each.adapter for order in own for each in (*order.step.chunks, *order.step.encode)]
    assert len(carried) > 4
    assert not any(adapter.updates for adapter in carried)


def test_each_weight_of_the_decoder_is_packed_by_exactly_one_rank(tiny_llama):
    def packed(shard):
        backend, checkpoint = TorchBackend(), SafetensorsCheckpoint(str(tiny_llama))
        with mock.patch.object(backend, "pack", wraps=backend.pack) as pack:
            load_model(checkpoint, family_of(checkpoint), backend, shard)
        return sum(part.numel() for call in pack.call_args_list for part in call.args)

    shares = [packed(Shard(rank, tensor_size=2, stages=2)) for rank in range(4)]
    assert sum(shares) == packed(Shard())
    assert shares == shares[::-1]


def test_the_ranks_notices_reach_the_engines_logger_once(tiny_llama, caplog):
    LLM(tiny_llama, gpu_memory_utilization=0.5, **TENSOR).close()
    assert caplog.text.count("gpu_memory_utilization has no effect") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "tensor_parallel_size=3 does not divide.*These sizes do: 1, 2, 4"),
        ({"pipeline_parallel_size": 3}, "pipeline_parallel_size=3 exceeds the model's 2 layers"),
        ({"heads": {"mine": lambda prompt: prompt}, **TENSOR}, r"heads\['mine'\] cannot be imported"),
        ({"device": "cuda:1", **TENSOR}, "device must be auto, cpu or cuda"),
        ({"max_model_len": 10**6, **TENSOR}, "max_model_len"),
    ],
)
def test_refusals(tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_llama, **options)
