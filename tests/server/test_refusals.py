"""A bad request gets a 4xx that names its field, and harms no other."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foveal.worker import model_runner
from tests.server.client import (
    CHAT,
    GOOD,
    beside_a_running_answer,
    data_url,
    events_of,
    image,
    joined,
    picture,
    question,
    refusal,
    said,
)
from tests.support.media_fixtures import image_bytes, noise

JSON = {"Content-Type": "application/json"}
TOOL = {"type": "function", "function": {"name": "look"}}
CUT_JPEG = data_url(image_bytes(noise(96, 64), "JPEG")[:-128])
BAD = {
    CHAT: [
        *({"messages": m} for m in (None, [], "Hi", [{"role": "owl"}], [{"role": "user", "content": 3}])),
        *({"messages": said(part)} for part in ("\ud800", "x" * 2000, "x" * 2**21, {"type": "input_audio"})),
        *({"messages": said(image(url))} for url in (CUT_JPEG, "data:,", "gopher://host/", "no such file")),
        {"messages": said(image(CUT_JPEG)), "stream": True},
        *({"messages": said(part)} for part in ({"type": 0, "text": "Hi"}, image(detail=False))),
        *({"messages": [{"role": "tool", **wrong}]} for wrong in ({"content": 0}, {"tool_calls": [TOOL]})),
        {"messages": said({"type": "image_embeds", "image_embeds": "AAAA"})},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]},
        *(
            {name: value}
            for name in ("n", "max_tokens", "max_completion_tokens")
            for value in (0, 1.5, "one", True)
        ),
        *({name: [i]} for name in ("stop_token_ids", "allowed_token_ids") for i in (-1, 10**6)),
        *({"logit_bias": bias} for bias in ({"-1": 1}, {"1000000": 1}, {"1": 101}, {"owl": 1})),
        *({"temperature": value} for value in (-1, 10**400)),
        *({"top_logprobs": value} for value in (3, -1)),
        *({"tool_choice": c} for c in ("required", "any", TOOL)),
        *({"tools": t} for t in ([TOOL, TOOL], [{"type": "web_search"}], [{"function": {"name": '"'}}])),
        {"tools": [{"function": {"name": "a", "parameters": {"type": "owl"}}}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "owl"}}}},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"regex": "a", "json": False}},
        {"structured_outputs": {"regex": "a"}, "tools": [TOOL]},
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        {"repetition_detection": {"min_counts": 1}},
        {"mm_processor_kwargs": {"owl": 1}},
        {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}, "messages": said(image())},
        {"chat_template": "{{ messages }}"},
        {"chat_template_kwargs": {"chat_template": "{{ messages }}"}},
        {"continue_final_message": True},
        {"stop": [""]},
        *(
            {"stop": [s], "tools": [TOOL], "tool_choice": "required"}
            for s in ("\n", "look", "}", "/tool_call>")
        ),
        {"messages": [{"role": "user", "content": "What?", "images": ["AAAA"]}]},
        {"messages": [{"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}]},
        {"stream_options": {"include_usages": True}},
        {"modalities": ["audio"]},
        {"prompt_logprobs": 21},
        {"use_beam_search": True},
        {"vllm_xargs": {"no_repeat_ngram_size": "x"}},
        {"guided_regex": "("},
        {"bad_words": [""]},
        *({"truncate_prompt_tokens": value} for value in (0, -2)),
        {
            "truncate_prompt_tokens": 3,
            "messages": said(image()),
            "add_generation_prompt": False,
            "continue_final_message": True,
        },
        {"temprature": 1},
    ],
    "/v1/completions": [
        *(
            {"prompt": p}
            for p in ("", [], [-1], [10**6], ["Hi", "x" * 2000], ["a"] * 1025, "<image>", [1, "a"])
        ),
        {"logprobs": 21},
        {"logprobs": 21, "echo": True},
        {"prompt_logprobs": -1},
        {"max_tokens": 0},
        {"suffix": "."},
        *({"best_of": value} for value in (2, True)),
    ],
    "/v1/responses": [
        *(
            {"input": i}
            for i in ([], [{"type": "item_reference"}], said({"type": "input_image", "file_id": "1"}))
        ),
        {"max_output_tokens": 0},
        {"previous_response_id": "resp_1"},
        {"text": {"format": {"type": "json_schema", "schema": {"type": "owl"}}}},
        {"truncation": "middle"},
        {"background": 0},
        {"input": [{"type": 0, "role": "user", "content": "Hi"}]},
        {"n": 2},
        {"stop": "\n", "tools": [{"type": "function", "name": "look"}], "tool_choice": "required"},
    ],
    "/generate": [
        {"text": "Hello", "input_ids": [1]},
        {"input_ids": [-1], "text": None},
        {"image_data": CUT_JPEG, "text": "<image>"},
        {"image_data": [picture(), CUT_JPEG], "text": ["<image>", "<image>"]},
        {"image_data": [picture()], "text": ["<image>", "<image>"]},
        *({"sampling_params": p} for p in ({"top_p": 2}, {"max_new_tokens": 0}, {"topk": 1}, {"regex": "("})),
        {"sampling_params": {"regex": "a", "structured_outputs": {"regex": "b"}}},
        {"sampling_params": {"sampling_seed": 1, "seed": 2}},
        {"sampling_params": {"min_new_tokens": 1, "min_tokens": 0}},
        {"return_hidden_states": True, "sampling_params": {"n": 2}},
        {"logprob_start_len": 0},
        *({"logprob_start_len": start, "return_logprob": True} for start in (-2, 100)),
        {"lora_path": [None, None]},
    ],
    "/encode": [
        {"text": None},
        {"text": "Hello", "input_ids": [1]},
        {"image_data": CUT_JPEG, "text": None},
        {"image_data": [], "text": None},
        {"dimensions": 0},
        {"rid": ["a", "b"]},
    ],
    "/v1/embeddings": [
        *({"input": i} for i in (None, "", [], [[]], [-1], [1, "a"], ["a"] * 1025, ["Hi", "x" * 2000])),
        *({"input": [i]} for i in ({}, {"content": []}, {"content": "a", "text": "b"}, {"audio": "a"})),
        *({"input": [i]} for i in ({"image": CUT_JPEG}, {"content": [{"type": "input_audio"}]})),
        {"input": "Hello", "messages": said("Hello")},
        {"messages": [], "input": None},
        *({"dimensions": value} for value in (0, 10**6)),
        {"encoding_format": "bytes"},
        {"add_generation_prompt": True},
        {"task": "classify"},
    ],
    "/pooling": [{"task": "classify"}],
    "/tokenize": [{"messages": None}, {"prompt": "Hello"}],
    "/detokenize": [{"tokens": [-1]}, {"tokens": [10**6]}],
}
CASES = [(path, fields) for path, cases in BAD.items() for fields in cases]


def sent(server, path, fields):
    return server.post(path, content=json.dumps(GOOD[path] | fields), headers=JSON)


@pytest.mark.parametrize(("path", "fields"), CASES, ids=lambda value: ascii(value)[:70])
def test_the_first_field_is_named(server, path, fields):
    assert refusal(sent(server, path, fields))["param"] == next(iter(fields))


def test_an_error_names_a_place_that_was_sent(server):
    owl, call = {"role": "owl", "content": ""}, {"type": "function_call", "name": "look", "arguments": "{}"}
    for path, fields, place in [
        (CHAT, {"messages": [owl], "tools": [TOOL]}, "messages[0]: role"),
        ("/v1/responses", {"input": [owl], "instructions": "Be brief."}, "input[0]: role"),
        ("/v1/responses", {"input": [call, call, owl]}, "input[2]: role"),
        ("/v1/embeddings", {"input": ["Hi", {"image": CUT_JPEG}]}, "input[1]: image 1"),
        ("/generate", {"text": ["<image>"] * 2, "image_data": [picture(), CUT_JPEG]}, "text[1]: image 1"),
        ("/encode", {"text": None, "image_data": [picture(), CUT_JPEG]}, "image_data[1]: image 1"),
    ]:
        assert refusal(sent(server, path, fields))["message"].startswith(place)


def test_a_schemas_error_is_laid_at_its_owner_without_the_grammar(server):
    good, bad = {"type": "object"}, {"type": "owl"}
    for parameters, schema, param, opening in [
        (bad, good, "tools", "tools: the parameters of 'click': "),
        (good, bad, "response_format", "The answer's schema: "),
    ]:
        tools = [TOOL, {"function": {"name": "click", "parameters": parameters}}]
        answer = {"type": "json_schema", "json_schema": {"schema": schema}}
        error = refusal(sent(server, CHAT, {"tools": tools, "response_format": answer}))
        assert error["param"] == param
        assert error["message"] == f"{opening}failed to compile JSON schema: Invalid type: owl"


def test_two_spellings_may_agree(server):
    server.ask(
        {"text": "Hi", "sampling_params": {"max_new_tokens": 1, "sampling_seed": 1, "seed": 1}}, "/generate"
    )


def test_a_stream_is_unchanged_by_bad_neighbours(server):
    body = question(image(), max_tokens=400)
    with beside_a_running_answer(server, body) as running:
        assert {sent(server, *case).status_code for case in CASES} == {400}
    server.forget()
    assert joined(running.result()) == server.text(body)


@pytest.mark.parametrize("data", [b"", b"[]", b"{", b"\xff", b'{"temperature": NaN}', b"[" * 10**5], ids=len)
def test_a_body_must_be_a_json_object(server, data):
    assert "JSON" in refusal(server.post(CHAT, content=data, headers=JSON))["message"]


def test_another_model_is_not_found(server):
    assert refusal(sent(server, CHAT, {"model": "gpt"}), 404)["param"] == "model"


def test_nulls_stand_for_defaults(server):
    nulls = dict.fromkeys(["stop", "tools", "tool_choice", "stream", "n", "audio"])
    assert server.text(question(**nulls)) == server.text(question())


WORDS = [
    "role",
    "user",
    "tool",
    "assistant",
    "content",
    "type",
    "text",
    "image_url",
    "url",
    "function",
    "name",
]
WORDS += [
    "tool_calls",
    "arguments",
    "json",
    "regex",
    "size",
    "video",
    "input_text",
    "function_call",
    "\ud800",
]
LEAVES = st.sampled_from([None, True, -1, 0, 1, 2**64, 1e308, "", *WORDS])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(WORDS), v, max_size=3)
)


@cache
def fields_of(server, path):
    document = server.get("/openapi.json").json()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return list(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"])


def mutated(draw, value):
    """With one value somewhere inside it replaced."""
    if not (value and isinstance(value, dict | list)) or not draw(st.integers(0, 4)):
        return draw(VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = mutated(draw, value[key])
    return changed


CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
ITEMS = [
    {"role": "user", "content": [{"type": "input_image", "image_url": picture(), "detail": "low"}]},
    {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Done."}]},
]
NESTED = [
    (CHAT, "messages", [*said(image(detail="low"), "Hi"), CALLED, {**said("Done.")[0], "role": "tool"}]),
    ("/v1/responses", "input", ITEMS),
]


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_body_is_the_servers_fault(server, data):
    if data.draw(st.booleans()):
        path, field, value = data.draw(st.sampled_from(NESTED))
        fields = {field: mutated(data.draw, value)}
    else:
        path = data.draw(st.sampled_from(sorted(GOOD)))
        fields = {data.draw(st.sampled_from(fields_of(server, path))): data.draw(VALUES)}
    response = sent(server, path, fields)
    assert response.status_code in (200, 400, 404), response.text


def failing_after(tokens, seed):
    """Makes the request with that seed fail, once it has that many tokens."""
    sample = model_runner.sample

    def sample_or_fail(logits, draw):
        if draw.sampling.seed == seed and draw.generated >= tokens:
            raise ArithmeticError("injected")
        return sample(logits, draw)

    return mock.patch.object(model_runner, "sample", sample_or_fail)


def test_a_failure_in_the_engine_is_one_500(server):
    bodies = [question(image(picture(seed)), seed=seed, max_tokens=30) for seed in range(3)]
    with failing_after(10, seed=1), ThreadPoolExecutor(3) as pool:
        first, failed, last = pool.map(lambda body: server.post(CHAT, json=body), bodies)
    assert "injected" in refusal(failed, 500)["message"]
    assert [r.json()["choices"][0]["message"]["content"] for r in (first, last)] == list(
        map(server.text, bodies[::2])
    )
    assert server.get("/health").status_code == 200


def test_a_failure_in_a_stream_is_its_last_event(server):
    with failing_after(300, seed=1):
        chat = server.chunks(question(seed=1, max_tokens=400))
        fields = {"seed": 1, "max_output_tokens": 400, "ignore_eos": True, "stream": True}
        response = events_of(sent(server, "/v1/responses", fields))
    assert chat[-1]["error"]["code"] == 500
    assert response[-1]["type"] == "response.failed"
    assert "injected" in response[-1]["response"]["error"]["message"]
