import asyncio
import json
import shutil

import pytest
import torch
import transformers

from foveal import (
    LLM,
    AsyncLLM,
    CheckpointError,
    PoolerConfig,
    PoolingParams,
    PromptTooLongError,
    RequestError,
)
from tests.support.engines import greedy, ledger, noise, user
from tests.support.qwen import save_qwen_vl

RAW = PoolingParams(use_activation=False)
PROMPT = {"prompt": "<|im_start|>Look: <image> and say what it is.", "multi_modal_data": {"image": noise()}}
TEXT = "The picture shows a river, a bridge and a market."


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture(scope="module")
def reference(tiny_smolvlm):
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_smolvlm).requires_grad_(False)
    inputs = transformers.AutoProcessor.from_pretrained(tiny_smolvlm)(
        text=PROMPT["prompt"], images=[[noise()]], return_tensors="pt"
    )
    return model.model(**inputs).last_hidden_state[0], model(**inputs).logits[0]


def states(llm, prompt=PROMPT, params=RAW):
    return llm.encode(prompt, params, pooling_task="token_embed")[0].outputs.data


def embedding(llm, prompt=TEXT, **params):
    return torch.tensor(llm.embed(prompt, pooling_params=PoolingParams(**params))[0].outputs.embedding)


def unit_length(x):
    return torch.nn.functional.normalize(x, dim=-1)


def test_every_row_equals_transformers(tiny_smolvlm, reference):
    exact = LLM(tiny_smolvlm, dtype="float32")
    torch.testing.assert_close(states(exact), reference[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(states(exact, params=None), unit_length(reference[0]), atol=1e-5, rtol=0)


def test_rows_are_the_same_cold_warm_chunked_and_after_generating(tiny_smolvlm):
    llm = LLM(tiny_smolvlm)
    cold, warm = (llm.encode(PROMPT, RAW)[0] for _ in range(2))
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (
        0,
        (len(cold.prompt_token_ids) - 1) // 16 * 16,
    )
    assert torch.equal(cold.outputs.data, warm.outputs.data)
    warm.outputs.data.zero_()  # the caller's own copy
    assert torch.equal(states(llm), cold.outputs.data)

    chunked = LLM(tiny_smolvlm, max_num_batched_tokens=7)
    chunked.generate(PROMPT, greedy(20))
    assert torch.equal(states(chunked), cold.outputs.data)
    assert ledger(llm) == ledger(chunked) == (0, 0, 0)


def test_prompt_logprobs_are_whole_after_a_hit(tiny_smolvlm, reference):
    llm = LLM(tiny_smolvlm, dtype="float32", max_num_batched_tokens=50)
    for hit in (False, True):
        [output] = llm.generate(PROMPT, greedy(2, prompt_logprobs=3, n=2))
        first, *rest = output.prompt_logprobs
        assert (first, bool(output.num_cached_tokens)) == (None, hit)
        expected = reference[1][:-1].log_softmax(1)
        for token_id, entries, row in zip(output.prompt_token_ids[1:], rest, expected, strict=True):
            assert set(entries) == {token_id, *row.topk(3).indices.tolist()}
            assert entries[token_id].logprob == pytest.approx(float(row[token_id]), abs=1e-4)
    assert llm.generate("x", greedy(1, prompt_logprobs=0))[0].prompt_logprobs == [None]


@pytest.mark.parametrize(
    ("kind", "pool"), [(None, lambda x: x[-1]), ("MEAN", lambda x: x.mean(0)), ("CLS", lambda x: x[0])]
)
def test_embeddings(tiny_smolvlm, llm, kind, pool):
    pooling, expected = LLM(tiny_smolvlm, pooler_config=PoolerConfig(pooling_type=kind)), pool(states(llm))
    torch.testing.assert_close(embedding(pooling, PROMPT), unit_length(expected))
    torch.testing.assert_close(embedding(pooling, PROMPT, dimensions=5), unit_length(expected[:5]))
    torch.testing.assert_close(embedding(pooling, PROMPT, use_activation=False), expected)


def test_media_needs_no_text_and_conversations_work_too(llm):
    frames = [noise(seed=1), noise(seed=2)]
    alone, marked, mixed, chat = llm.embed(
        [
            {"multi_modal_data": {"image": noise()}},
            {"prompt": "<image>", "multi_modal_data": {"image": noise()}},
            {"prompt": "", "multi_modal_data": {"image": noise(), "video": frames}},
            user(noise(), "<image>"),
        ]
    )
    assert alone.outputs == marked.outputs != mixed.outputs
    assert [item.modality for item in mixed.media] == ["image", "video"]
    assert (
        chat.prompt_token_ids
        == llm.chat(user(noise(), "<image>"), add_generation_prompt=False)[0].prompt_token_ids
    )


def test_a_prompt_without_an_answer_may_fill_the_context(tiny_llama):
    llm = LLM(tiny_llama, max_model_len=32, runner="pooling")
    assert states(llm, "~" * 32).shape == (32, 48)
    with pytest.raises(PromptTooLongError):
        llm.embed("~" * 33)


def with_pooling_files(source, folder, pooling, modules=("Pooling", "Normalize")):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    listed = [
        {"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(modules, 1)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def test_a_checkpoints_sentence_transformers_files_are_respected(tiny_llama, tmp_path):
    mean = states(LLM(tiny_llama), TEXT).mean(0)
    old = {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}
    torch.testing.assert_close(
        embedding(LLM(with_pooling_files(tiny_llama, tmp_path, old))), unit_length(mean)
    )
    folder = with_pooling_files(tiny_llama, tmp_path, {"pooling_mode": "mean"}, ["Pooling"])
    torch.testing.assert_close(embedding(LLM(folder)), mean)
    torch.testing.assert_close(
        embedding(LLM(folder, pooler_config={"use_activation": True})), unit_length(mean)
    )
    (folder / "config_sentence_transformers.json").write_text('{"default_prompt_name": "query"}')
    with pytest.raises(RequestError, match="adding the default prompt 'query'"):
        embedding(LLM(folder))
    (folder / "config_sentence_transformers.json").unlink()
    folder = with_pooling_files(tiny_llama, tmp_path, {"pooling_mode_max_tokens": True}, ["Pooling", "Dense"])
    with pytest.raises(RequestError, match="the module Dense and the pooling mode max_tokens"):
        embedding(LLM(folder))


@pytest.mark.parametrize("family", ["llama", "smolvlm", "qwen"])
def test_a_checkpoint_without_a_language_head_embeds_and_says_why_it_cannot_generate(
    request, tmp_path, family
):
    whole = (
        save_qwen_vl(tmp_path / "whole", "2.5")
        if family == "qwen"
        else request.getfixturevalue(f"tiny_{family}")
    )
    bare = shutil.copytree(whole, tmp_path / "bare")
    kind = (
        transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForImageTextToText
    )
    kind.from_pretrained(whole).model.save_pretrained(bare)
    prompt = TEXT if family == "llama" else user(noise(), TEXT)
    assert torch.equal(embedding(LLM(bare), prompt), embedding(LLM(whole), prompt))
    with pytest.raises(RequestError, match=r"lacks the tensor lm_head\.weight"):
        LLM(bare).generate("x")
    with pytest.raises(CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        LLM(bare, runner="generate")


@pytest.mark.parametrize(
    ("params", "task", "message"),
    [
        (None, "classify", "one of embed, token_embed"),
        (PoolingParams(task="embed"), "token_embed", "pooling_params says"),
        (PoolingParams(dimensions=49), "embed", "from 1 to 48"),
        (greedy(), "embed", "a PoolingParams"),
        ([RAW, RAW], "embed", "2 entries for 1 prompts"),
    ],
)
def test_bad_parameters_are_refused_by_name(llm, params, task, message):
    with pytest.raises(RequestError, match=message):
        llm.encode("x", params, pooling_task=task)


def test_the_async_engine_encodes_while_it_generates(tiny_smolvlm, llm):
    async def last(stream):
        return [output async for output in stream][-1]

    async def run():
        async with AsyncLLM(tiny_smolvlm) as engine:
            return await asyncio.gather(
                last(engine.encode(PROMPT, RAW)), last(engine.generate("x", greedy(30)))
            )

    pooled, generated = asyncio.run(run())
    assert torch.equal(pooled.outputs.data, states(llm))
    assert len(generated.outputs[0].token_ids) == 30
