"""Whole requests through the CUDA back end, against the torch back end in float32 on the CPU."""

import pytest
import torch
import transformers

from foveal import LLM, EngineError, LoRARequest, SamplingParams, StructuredOutputsParams
from foveal.worker.encoder import Encoder
from tests.support.adapters import linear_names, save_adapter
from tests.support.devices import ON_GPU
from tests.support.engines import add, greedy, ledger, noise, page_bytes, recorded_logits, runner_of, user
from tests.support.qwen import save_qwen

SMALL = {"mm_processor_kwargs": {"max_pixels": 96 * 64}}


def exact(folder):
    return LLM(folder, device="cpu", dtype="float32")


def assert_agrees(llm, output, reference, messages, bound=None, **options):
    """The reference is made to give the same answer. Logits of these models spread by about 1."""
    [answer] = output.outputs
    with recorded_logits(forced=answer.token_ids) as rows:
        reference.chat(messages, greedy(len(answer.token_ids)), **options)
    bound = bound or max(1e-4, 20 * torch.finfo(runner_of(llm)._ops.dtype).eps)
    for logprobs, row in zip(answer.logprobs, rows, strict=True):
        expected = row.log_softmax(0)
        assert max(abs(entry.logprob - expected[token_id]) for token_id, entry in logprobs.items()) < bound


def test_prompts_streams_and_images_in_one_batch(cuda_llm, folder_of):
    folder = folder_of("qwen3-vl")
    llm, reference = cuda_llm(folder, max_num_batched_tokens=32), exact(folder)
    conversations = [user("Hi"), user(noise(), "Or?", noise(64, 128, seed=1))]
    for messages, output in zip(conversations, llm.chat(conversations, greedy(2), **SMALL), strict=True):
        assert_agrees(llm, output, reference, messages, **SMALL)
    [again] = llm.chat(conversations[1], greedy(1), **SMALL)
    assert again.num_cached_tokens >= 32
    assert_agrees(llm, again, reference, conversations[1], **SMALL)
    assert (runner_of(llm)._ops.name, ledger(llm)) == ("triton", (0, 0, 0))


@pytest.mark.parametrize("device", [ON_GPU])
@pytest.mark.parametrize("eager", [False, True])
def test_every_family(cuda_llm, folder_of, family, eager):
    llm, reference = cuda_llm(folder_of(family), enforce_eager=eager), exact(folder_of(family))
    for seed in range(2):  # the second time, graphs are replayed
        conversations = [user(noise(seed=seed), "What?", noise(60, 90, seed)), user(f"{seed} bridges " * 40)]
        for messages, output in zip(conversations, llm.chat(conversations, greedy(24)), strict=True):
            assert_agrees(llm, output, reference, messages)


@pytest.mark.parametrize("device", [ON_GPU])
def test_the_cache_is_sized_from_the_share_of_memory(cuda_llm, folder_of):
    free, total = torch.cuda.mem_get_info()
    share = (total - free + (4 << 30)) / total
    llm = cuda_llm(folder_of("idefics3"), gpu_memory_utilization=share, kv_cache_memory_bytes=None)
    llm.chat(user(noise(), "What?"), greedy(4))
    assert llm._engine._core.scheduler.pages.available * page_bytes(llm) > 1 << 30
    assert total - torch.cuda.mem_get_info()[0] <= share * total


def test_all_that_grows_with_the_pages_is_counted(cuda_llm, tiny_llama):
    runner = runner_of(cuda_llm(tiny_llama, kv_cache_memory_bytes=(allowed := 1 << 22)))
    held = [*runner._caches, runner._tokens, runner._next_tokens, runner._states._rows]
    size, pages = sum(each.nbytes for each in held), len(runner._tokens) // 16
    assert size <= allowed < size + size // pages


def test_sixteen_bits_with_int8_weights(cuda_llm, tmp_path):
    folder, messages = save_qwen(tmp_path, "3", tie_word_embeddings=False), user("Hi")
    llm = cuda_llm(folder, dtype="float16", quantization="int8")
    # Each weight moves by up to 1 / 254 of its group's largest.
    assert_agrees(llm, llm.chat(messages, greedy(2))[0], exact(folder), messages, bound=0.1)


def test_an_adapter_is_not_lost_to_a_graph(cuda_llm, folder_of, tmp_path):
    folder, messages = folder_of("idefics3"), user({"image": noise(), "do_image_splitting": False})
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    save_adapter(
        model, tmp_path, linear_names(model), use_dora=True, modules_to_save=["connector", "lm_head"]
    )
    llm, reference = cuda_llm(folder), exact(folder)
    for adapter in (LoRARequest("a", 1, tmp_path), None):  # nor left in one
        [output] = llm.chat(messages, greedy(2), lora_request=adapter)
        assert_agrees(llm, output, reference, messages, lora_request=adapter)


def test_steps_overlap_and_answers_end_where_they_should(cuda_llm, tiny_llama):
    """Each answer is forced, so that rounding cannot change it."""
    llm, launched = cuda_llm(tiny_llama), []
    core = llm._engine._core
    submit, core._execute = core._execute, lambda step: launched.append(step) or submit(step)
    params = [
        greedy(4, logit_bias={7: 90, 8: 70, 9: 50}, repetition_penalty=1.9, stop_token_ids=[8]),
        greedy(3, allowed_token_ids=[11]),
        SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["xy"])),
    ]
    outputs = llm.generate([{"prompt_token_ids": [1] * 15}] * 3, params)
    assert [output.outputs[0].token_ids for output in outputs[:2]] == [[7, 8], [11] * 3]
    assert outputs[2].outputs[0].text == "xy"
    ahead = [[chunk.sequence_id for chunk in step.chunks if chunk.metadata.is_ahead] for step in launched]
    assert ahead[:3] == [[], [0, 1], [0, 1]]
    assert ledger(llm) == (0, 0, 0)


def test_hidden_states_and_prompt_logprobs_after_a_hit(cuda_llm, tiny_llama):
    llm, reference, prompt = cuda_llm(tiny_llama), exact(tiny_llama), {"prompt_token_ids": [*range(20)]}
    bound = max(1e-4, 20 * torch.finfo(runner_of(llm)._ops.dtype).eps)
    ours, theirs = (each.generate(prompt, greedy(1, prompt_logprobs=0))[0] for each in (llm, reference))
    assert abs(ours.prompt_logprobs[19][19].logprob - theirs.prompt_logprobs[19][19].logprob) < bound
    ours, theirs = (each.encode(prompt, pooling_task="token_embed")[0] for each in (llm, reference))
    assert ours.num_cached_tokens == 16
    assert (ours.outputs.data - theirs.outputs.data).abs().max() < bound


def test_running_out_of_memory_or_into_a_nan_fails_one_request(cuda_llm, folder_of, monkeypatch):
    llm, compute = cuda_llm(folder_of("idefics3")), Encoder._compute

    def short_of_memory(encoder, units):
        if any(unit.pixels.max() == 0 for unit in units):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute(encoder, units)

    monkeypatch.setattr(Encoder, "_compute", short_of_memory)
    runner_of(llm)._decoder._embedding[llm.get_tokenizer().encode("~")[-1]] = torch.nan
    black, plain = ({"image": x, "do_image_splitting": False} for x in (noise().point(lambda _: 0), noise()))
    core = llm._engine._core
    conversations = [user(black), user("~"), user(plain)]
    requests = [add(llm, each, greedy(1)) for each in conversations]
    while core.is_busy:
        core.step()
    assert [type(request.error) for request in requests] == [EngineError, EngineError, type(None)]
    assert "out of memory" in str(requests[0].error)
    assert "not finite" in str(requests[1].error)
    assert_agrees(llm, requests[2].take(), exact(folder_of("idefics3")), conversations[2])
    assert ledger(llm) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks(cuda_llm, device, folder_of, split):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, messages = folder_of("qwen3-vl"), user(noise())
    with cuda_llm(folder, **{split: 2}) as llm:
        [output] = llm.chat(messages, greedy(2), **SMALL)
    assert_agrees(None, output, exact(folder), messages, bound=1e-4 if device == "cpu" else 0.16, **SMALL)
