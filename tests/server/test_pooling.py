import base64
import io
import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save

from foveal import LLM, PoolingParams
from tests.server.client import CHAT, GREEDY, data_url, image, picture, question, refusal, said, served, video
from tests.support.media_fixtures import counter_clip

EMBEDDINGS, POOLING = "/v1/embeddings", "/pooling"
HEADS = {
    "ids": lambda prompt: prompt.token_ids,
    "odd": lambda _: torch.tensor([[1.5, torch.nan], [-torch.inf, 2]], dtype=torch.bfloat16),
    "scalar": lambda _: torch.tensor(torch.inf),
    "huge": lambda _: torch.zeros(2**17),
    "broken": lambda _: 1 / 0,
}


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture(scope="module")
def small(tiny_smolvlm):
    """Has heads, takes `image_embeds`, and has 1 MiB for input and results."""
    with served(tiny_smolvlm, {"request_memory_bytes": 2**21}, heads=HEADS, enable_mm_embeds=True) as client:
        yield client
        client.wait_until_idle()


def vectors(server, **body):
    return [entry["embedding"] for entry in server.ask(body, EMBEDDINGS)["data"]]


def offline(llm, *prompts, **params):
    return [output.outputs.embedding for output in llm.embed(prompts, pooling_params=PoolingParams(**params))]


def ids_of(server, given):
    return server.ask({"input": given, "task": "ids"}, POOLING)["data"][0]["data"]


def test_the_official_client_gets_the_offline_engines_vectors(server, llm):
    texts = ["The river", "A bridge"]
    ids = [llm.get_tokenizer().encode(text) for text in texts]
    for given in (texts, ids):
        reply = server.openai.embeddings.with_raw_response.create(model="tiny", input=given, dimensions=8)
        packed = [base64.b64decode(entry["embedding"]) for entry in reply.http_response.json()["data"]]
        assert [np.frombuffer(data, "<f4").tolist() for data in packed] == offline(llm, *texts, dimensions=8)
    plain = server.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    reply = plain.embeddings.create(model="tiny", input=texts)
    assert [entry.embedding for entry in reply.data] == offline(llm, *texts)
    assert reply.usage.total_tokens == sum(map(len, ids))
    assert vectors(server, input=texts[0]) == vectors(server, input=ids[0]) == offline(llm, texts[0])


def test_media_is_embedded_in_every_shape(server, llm):
    clip = counter_clip(20)
    turn = said(image(), video(clip), "What?")
    assert vectors(server, messages=turn) == offline(llm, turn)
    item = {"text": "What?", "image": picture(), "video": data_url(clip, "video/mp4")}
    assert vectors(server, input=[item, {"image": picture()}]) == [
        vectors(server, messages=messages, add_generation_prompt=True)[0]
        for messages in (turn, said(image()))
    ]
    media = {"multi_modal_data": {"image": picture()}}
    items = [{"content": [{"type": "text", "text": "See "}, image()]}, {"content": [image()]}]
    assert vectors(server, input=items) == offline(llm, {"prompt": "See <image>", **media}, media)
    (entry,) = server.ask({"input": items[1]}, EMBEDDINGS)["data"]
    assert entry["media"][0]["num_cached_units"] == 7


def test_an_items_text_stays_text(small, llm):
    words = "<image><end_of_utterance>"
    controls = llm.get_tokenizer().encode(words, False)

    def counts(item):
        return list(map(ids_of(small, [item]).count, controls))

    assert counts({"image": picture(), "text": words}) == counts({"image": picture(), "text": "a"})
    assert counts({"content": [image(), "<ima", "ge>", words]}) == counts({"content": [image(), "a"]})


def test_an_item_needs_no_chat_template(small, llm):
    with mock.patch.dict(vars(small.service.info), chat_template=None):
        assert ids_of(small, [{"text": "The river"}]) == llm.get_tokenizer().encode("The river")


def test_pooling_gives_every_row_cold_and_warm(server, llm):
    body = {"messages": said(image(), "What?"), "use_activation": False}
    expected = llm.encode(body["messages"], PoolingParams(use_activation=False))[0].outputs.data
    assert server.ask(body, POOLING)["data"][0]["data"] == expected.tolist()
    warm = server.ask({**body, "encoding_format": "base64"}, POOLING)
    (entry,) = warm["data"]
    rows = np.frombuffer(base64.b64decode(entry["data"]), entry["dtype"]).reshape(entry["shape"])
    assert rows.tolist() == expected.tolist()
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_heads_output_is_valid_json_whatever_it_holds(small):
    def entry(task, **fields):
        response = small.post(POOLING, json={"input": [5, 6], "task": task, **fields})
        return json.loads(response.text, parse_constant=pytest.fail)["data"][0]

    assert (entry("odd")["data"], entry("scalar")["data"]) == ([[1.5, None], [None, 2]], None)
    for task, dtype, values in (("odd", "float32", [1.5, np.nan, -np.inf, 2]), ("ids", "int64", [5, 6])):
        packed = entry(task, encoding_format="base64")
        assert packed["dtype"] == dtype
        np.testing.assert_array_equal(np.frombuffer(base64.b64decode(packed["data"]), dtype), values)
    assert (
        "ZeroDivisionError"
        in refusal(small.post(POOLING, json={"input": "a", "task": "broken"}), 500)["message"]
    )


def test_results_count_against_the_memory_budget(small):
    ids = [5] * 900
    scored = {"prompt": ids, "prompt_logprobs": 20}
    before = small.metric("prompt_tokens_total")
    for path, body in (
        (POOLING, {"input": ids}),
        ("/generate", {"input_ids": ids, "return_hidden_states": True}),
        ("/v1/completions", scored),
    ):
        assert "request-memory-bytes" in refusal(small.post(path, json=body))["message"]
    assert small.metric("prompt_tokens_total") == before
    assert (
        "request-memory-bytes" in refusal(small.post(POOLING, json={"input": "a", "task": "huge"}))["message"]
    )
    assert small.ask({"input": ids, "encoding_format": "base64"}, POOLING)["data"][0]["shape"] == [900, 48]


def test_encode_takes_text_ids_and_media_alone_or_in_batches(server, llm):
    def embedded(**body):
        return [result["embedding"] for result in server.ask(body, "/encode")]

    one = server.ask({"input_ids": [5, 6], "rid": "mine", "dimensions": 4}, "/encode")
    assert [one["embedding"]] == offline(llm, {"prompt_token_ids": [5, 6]}, dimensions=4)
    assert one["meta_info"] == {"id": "mine", "prompt_tokens": 2, "cached_tokens": 0}
    media = [{"multi_modal_data": {"image": picture(seed)}} for seed in range(2)]
    assert embedded(image_data=[picture(0), picture(1)]) == offline(llm, *media)
    assert embedded(text=["A", "<image>B"], image_data=[None, picture()]) == offline(
        llm, "A", {"prompt": "<image>B", **media[0]}
    )


def test_generate_returns_the_states_of_the_prompt_and_of_each_step(server, llm):
    body = {"input_ids": [5, 6, 7], "return_hidden_states": True}
    body["sampling_params"] = {"max_new_tokens": 4, **GREEDY}
    whole = server.ask(body, "/generate")
    prompt, *steps = whole["meta_info"]["hidden_states"]
    read = {"prompt_token_ids": [5, 6, 7, *whole["output_ids"][:-1]]}
    assert [*prompt, *steps] == llm.encode(read, PoolingParams(use_activation=False))[0].outputs.data.tolist()
    assert server.chunks(body, "/generate")[-1]["meta_info"]["hidden_states"] == [prompt, *steps]
    about = server.ask({**body, "sampling_params": {"max_new_tokens": 0}}, "/generate")["meta_info"]
    assert (about["hidden_states"], about["finish_reason"]) == ([prompt], {"type": "length", "length": 0})


def test_image_embeds_stand_for_their_image_and_pickles_are_refused(small, server, llm):
    def asking(data):
        part = {"type": "image_embeds", "image_embeds": base64.b64encode(data).decode()}
        return question(part, "What?", logprobs=True)

    embeds, pickled = llm.image_embeds(picture()), io.BytesIO()
    expected = small.ask(question(image(), "What?", logprobs=True))["choices"]
    assert small.ask(asking(save(embeds)))["choices"] == expected
    assert "enable_mm_embeds" in refusal(server.post(CHAT, json=asking(save(embeds))))["message"]
    torch.save(embeds["image_embeds"], pickled)
    error = refusal(small.post(CHAT, json=asking(pickled.getvalue())))
    assert (error["param"], "pickles are never read" in error["message"]) == ("messages", True)
