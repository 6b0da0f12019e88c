"""Requests as the clients of other servers write them."""

from dataclasses import replace
from unittest import mock

import pytest

from foveal.utils import notices
from tests.server.client import CHAT, GOOD, image, picture, question, refusal, said

RUNNING = [path for path in GOOD if "tokenize" not in path]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def ids_of(server, body):
    reply = server.ask({**body, "return_token_ids": True})
    return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]


@pytest.mark.parametrize("path", GOOD)
def test_a_field_without_effect_is_served_and_named_once(server, caplog, path):
    names = [
        "chat_id",
        "request_id",
        "cache_prompt",
        "verbosity",
        "session_id",
        "speed",
        "a\nb\x1b" + "c" * 99,
    ]
    for _ in range(2):
        server.ask(GOOD[path] | dict.fromkeys(names, "x"), path)
    assert caplog.messages == [f"The field {name[:60]!a} has no effect." for name in names]


def test_made_up_names_cannot_fill_the_log(server, caplog):
    for turn in range(2):
        fields = {f"made_up_{turn}_{index}": 1 for index in range(300)}
        server.ask(question(**fields, chat_template_kwargs=fields, messages=[said("Hi")[0] | fields]))
    assert len(caplog.messages) == notices.MAX_CLIENT_NOTICES
    assert caplog.messages[-1].endswith("No more notices of this kind will be given.")


def test_such_fields_change_nothing_at_any_depth(server):
    def body(extra, detail):
        text, shown = {"type": "text", "text": "Hi", **extra}, {**image(detail=detail, **extra), **extra}
        form = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}, **extra}, **extra}
        return question(
            messages=[{**said(shown, text)[0], **extra}],
            tools=[{**TOOL, "function": TOOL["function"] | extra, **extra}],
            response_format=form,
            stream_options=extra,
            repetition_detection=extra,
            vllm_xargs=extra,
            **extra,
        )

    extra = {"id": "lc_1", "cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {}, "index": 0}
    assert ids_of(server, body(extra, "original")) == ids_of(server, body({}, "high"))


def test_the_parts_of_responses_are_read_in_chat_too(server):
    parts = [{"type": "input_image", "image_url": picture()}, {"type": "input_text", "text": "a"}]
    parts.append({"type": "refusal", "refusal": "b"})
    assert ids_of(server, question(*parts)) == ids_of(server, question(image(), "a", "b"))


def test_responses_take_what_newer_clients_add(server):
    text = {"type": "input_text", "text": "Hi", "prompt_cache_breakpoint": {}}
    items = [{"type": "reasoning", "summary": []}, {"role": "user", "content": [text], "cache_control": {}}]
    newer = {"input": items, "text": {"verbosity": "low"}, "reasoning": {"effort": "low", "summary": "auto"}}
    replies = [
        server.ask({"max_output_tokens": 4, "temperature": 0, **fields}, "/v1/responses")
        for fields in ({**newer, "include": ["file_search_call.results"]}, {"input": "Hi"})
    ]
    assert replies[0]["output"][0]["content"] == replies[1]["output"][0]["content"]


@pytest.mark.parametrize(
    ("path", "fields", "opening", "advice"),
    [
        (CHAT, {"temprature": 0}, "temprature", "Did you mean temperature?"),
        (CHAT, {"maxTokens": 1}, "maxTokens", "Did you mean max_tokens?"),
        (CHAT, {"modle": "tuned"}, "modle", "Did you mean model?"),
        (
            CHAT,
            {"tools": [{"function": {"name": "a", "paramters": {}}}]},
            "tools[0].function.paramters",
            "parameters?",
        ),
        (CHAT, {"messages": said(image(detial="low"))}, "messages[0]: detial", "Did you mean detail?"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_call": [1]}]},
            "messages[0]: tool_call",
            "tool_calls?",
        ),
        (CHAT, {"repeat_penalty": 1.1}, "repeat_penalty", "Send repetition_penalty."),
        (CHAT, {"functions": [{"name": "a"}]}, "functions", "Send tools and tool_choice."),
        (
            CHAT,
            {"response_format": {"type": "json_object", "schema": {"a": 1}}},
            "response_format.schema",
            'schema".',
        ),
        (CHAT, {"messages": said(image(max_pixels=9))}, "messages[0]: max_pixels", "size."),
        (CHAT, {"messages": said({**image(), "text": "Hi"})}, "messages[0]: text", "a part of its own."),
        ("/v1/completions", {"max_new_tokens": 1}, "max_new_tokens", "Send max_tokens."),
        ("/v1/responses", {"max_tokens": 1}, "max_tokens", "Send max_output_tokens."),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, "response_format", "text.format."),
        ("/generate", {"temperature": 0}, "temperature", "Send it in sampling_params."),
        (
            "/generate",
            {"sampling_params": {"max_tokens": 1}},
            "sampling_params.max_tokens",
            "max_new_tokens.",
        ),
        ("/v1/embeddings", {"input": said("Hi")}, "input[0].role", "as messages."),
        ("/pooling", {"embed_dtype": "float16"}, "embed_dtype", "float32 values."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_typo_or_a_field_that_could_change_the_answer_is_refused(server, path, fields, opening, advice):
    error = refusal(server.post(path, json=GOOD[path] | fields))
    assert error["message"].startswith(f"{opening} is not ")
    assert error["message"].endswith(advice)
    assert error["param"] == next(iter(fields))


def test_such_a_field_may_be_sent_with_the_value_that_asks_for_nothing(server):
    idle = {"use_beam_search": False, "best_of": 1, "repeat_penalty": 1.0, "functions": [], "echo": False}
    assert server.text(question(**idle)) == server.text(question())


def test_numbers_may_be_written_as_other_programs_write_them(server):
    def body(number):
        looping = {"max_pattern_size": number(2), "min_count": number(9)}
        return question(
            image(size={"longest_edge": 64 if number is int else 64.0}),
            **{name: number(5) for name in ("max_tokens", "seed", "top_k", "temperature", "top_logprobs")},
            logprobs=True,
            stop_token_ids=[number(7)],
            repetition_detection=looping,
            stop="5",
        )

    assert ids_of(server, body(float)) == ids_of(server, body(str)) == ids_of(server, body(int))
    data = '{"input_ids": [[70.0, 7.1e1]], "sampling_params": [{"max_new_tokens": 2E0, "ignore_eos": true}]}'
    (reply,) = server.post("/generate", content=data, headers={"Content-Type": "application/json"}).json()
    assert (reply["meta_info"]["prompt_tokens"], reply["meta_info"]["completion_tokens"]) == (2, 2)


def test_minerus_ban_and_bad_words_are_honoured(server):
    body = question(max_tokens=4, logit_bias={"65": 90, "66": 60, "67": 30})
    assert ids_of(server, body)[1] == [65] * 4
    assert ids_of(server, body | {"vllm_xargs": {"no_repeat_ngram_size": 3, "debug": False}})[1] == [
        65,
        65,
        65,
        66,
    ]
    assert ids_of(server, body | {"bad_words": [server.text(body)[0]]})[1] == [66] * 4


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"const": 17}},
        {"guided_json": '{"const": 17}'},
        {"guided_regex": "1[7]", "guided_decoding_backend": "outlines"},
        {"guided_choice": ["17"]},
        {"guided_grammar": 'root ::= "17"'},
    ],
    ids=str,
)
def test_guided_fields_are_honoured_on_every_route(server, fields):
    assert server.text(question(**fields)) == "17"
    assert server.ask({"prompt": "Hi", **fields}, "/v1/completions")["choices"][0]["text"] == "17"
    assert server.ask({"input": "Hi", **fields}, "/v1/responses")["output"][0]["content"][0]["text"] == "17"
    assert server.ask({"text": "Hi", "sampling_params": fields}, "/generate")["text"] == "17"


@pytest.mark.parametrize("path", RUNNING)
def test_a_priority_reaches_the_engine_in_each_protocols_own_sense(server, path):
    with mock.patch.object(server.core, "add", wraps=server.core.add) as add:
        server.ask(GOOD[path] | {"priority": -3}, path)
    assert add.call_args.args[0].job.priority == (3 if path in ("/generate", "/encode") else -3)


def test_reasoning_fields_and_documents_go_to_the_template(server):
    template = "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} {{ documents }}"
    trusting = replace(server.service.settings, trust_request_chat_template=True)
    with mock.patch.object(server.service, "settings", trusting):
        prompts = [
            server.prompt_of({"messages": said("Hi"), "chat_template": template, **fields})
            for fields in (
                {"reasoning_effort": "low"},
                {"reasoning": {"effort": "none"}, "documents": [{"a": "b"}]},
                {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            )
        ]
    assert prompts == ["Hi low True ", "Hi none False [{'a': 'b'}]", "Hi low False "]


def test_tokens_may_be_spelt_as_their_ids(server):
    fields = {"return_tokens_as_token_ids": True, "max_tokens": 1, "allowed_token_ids": [70]}
    chat = server.ask(question(logprobs=True, **fields))["choices"][0]["logprobs"]
    raw = server.ask({"prompt": "Hi", "logprobs": 0, **fields}, "/v1/completions")["choices"][0]["logprobs"]
    assert [chat["content"][0]["token"]] == raw["tokens"] == ["token_id:70"]


@pytest.mark.parametrize("length", [2000, 2**21])
def test_a_prompt_that_is_too_long_is_told_in_the_words_that_clients_look_for(server, length):
    message = refusal(server.post(CHAT, json=question("~" * length)))["message"]
    assert message.startswith("This model's maximum context length is 1024 tokens")
    assert "prompt is too long" in message
