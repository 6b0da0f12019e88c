"""Anthropic's routes, through its own client."""

import base64
import json

import anthropic
import httpx
import pytest

from tests.media.documents import text_pdf
from tests.server.client import image, question, said
from tests.server.command import command_serving
from tests.support.media_fixtures import image_bytes, noise

PNG = base64.b64encode(image_bytes(noise(96, 64, 0))).decode()
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
SCHEMA = {
    "type": "object",
    "properties": {"x": {"enum": [7]}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOL = {"name": "click", "description": "Clicks.", "input_schema": SCHEMA}
AS_OPENAI = {
    "type": "function",
    "function": {"name": "click", "description": "Clicks.", "parameters": SCHEMA},
}


@pytest.fixture(scope="module")
def clients(tiny_smolvlm):
    with (
        command_serving(tiny_smolvlm, "--api-key", "key", "--served-model-name", "owl") as (_, client),
        anthropic.Anthropic(base_url=str(client.base_url), api_key="key", max_retries=0) as official,
    ):
        client.headers["Authorization"] = "Bearer key"
        yield official, client


def ask(official, messages, **fields):
    """The whole reply, which the stream must equal."""
    fields = {
        "model": "owl",
        "max_tokens": 6,
        "messages": messages,
        "extra_body": {"temperature": 0},
    } | fields
    whole = official.messages.create(**fields)
    with official.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        blocks = [block.model_dump(include={"type", "text", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert gist(streamed) == gist(whole)
    return whole


def read_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_it_answers_as_chat_does_and_counts_the_same_tokens(clients):
    official, client = clients
    texts = "x-anthropic-billing-header: cch=1", "Be", "brief."
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
    chat = client.ask(
        question(messages=[{"role": "system", "content": "Be\nbrief."}, *said(image(), "What?")])
    )
    message = ask(official, messages := said(IMAGE, "What?"), system=system)
    text = chat["choices"][0]["message"]["content"]
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    counted = official.messages.count_tokens(model="owl", messages=messages, system=system)
    assert counted.input_tokens == read_tokens(message) == chat["usage"]["prompt_tokens"]
    assert message.usage.cache_read_input_tokens > message.usage.input_tokens
    stopped = ask(official, messages, system=system, stop_sequences=[stop := text.strip("\ufffd")[-1]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_a_document_is_its_pages_or_its_text(clients):
    official, client = clients
    data = base64.b64encode(text_pdf("One", "Two")).decode()
    pdf = {
        "type": "document",
        "title": "A",
        "source": {"type": "base64", "media_type": "application/pdf", "data": data},
    }
    text = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    chat = client.ask(question("A\n", {"type": "file", "file": {"file_data": data}}, "B\n"))
    message = ask(official, said(pdf, text))
    assert (read_tokens(message), len(message.media)) == (chat["usage"]["prompt_tokens"], 2)
    assert message.content[0].text == chat["choices"][0]["message"]["content"]


def test_a_tool_is_called_and_its_result_is_read(clients):
    official, client = clients
    message = ask(
        official, said("Go."), tools=[TOOL], tool_choice={"type": "tool", "name": "click"}, max_tokens=99
    )
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "click", {"x": 7})
    result = {"type": "tool_result", "tool_use_id": call.id, "is_error": True, "content": [IMAGE]}
    messages = [*said("Go."), {"role": "assistant", "content": message.content}, *said(result, "And?")]
    function = {"name": "click", "arguments": '{"x": 7}'}
    as_chat = [
        *said("Go."),
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {**said("Error: ", image())[0], "role": "tool", "tool_call_id": call.id},
        *said("And?"),
    ]
    chat, later = (
        client.ask(question(messages=as_chat, tools=[AS_OPENAI])),
        ask(official, messages, tools=[TOOL]),
    )
    counts = [
        official.messages.count_tokens(model="owl", messages=messages[:n], tools=[TOOL]) for n in (1, 2)
    ]
    assert counts[1].input_tokens > counts[0].input_tokens + len(function["arguments"])
    assert read_tokens(later) == chat["usage"]["prompt_tokens"]
    assert later.content[0].text == chat["choices"][0]["message"]["content"]


def test_an_answer_follows_a_schema_or_goes_on_from_its_start(clients):
    official, client = clients
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = ask(official, said("Go."), output_config=wanted, max_tokens=99)
    assert (json.loads(message.content[0].text), message.stop_reason) == ({"x": 7}, "end_turn")
    begun = [*said("Go."), {"role": "assistant", "content": "The"}]
    chat = client.ask(question(messages=begun, continue_final_message=True, add_generation_prompt=False))
    assert read_tokens(ask(official, begun)) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "is not served here"),
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "invalid_request_error", "tools[0].type"),
        ({"tool_choice": {"type": "tool"}}, "invalid_request_error", "has a name"),
        ({"messages": said({"type": "tool_use"})}, "invalid_request_error", "messages[0]: a content block's"),
        (
            {"messages": said({"type": "image", "source": {"type": "file"}})},
            "invalid_request_error",
            "base64 or url",
        ),
        (
            {"messages": said({"type": "image", "source": {"type": "url", "url": "/a.png"}})},
            "invalid_request_error",
            "local",
        ),
        (
            {"messages": said({"type": "document", "source": {}, "citations": {"enabled": True}})},
            "invalid_request_error",
            "citations",
        ),
    ],
)
def test_a_refusal_has_anthropics_form(clients, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as refused:
        clients[0].messages.create(**{"model": "owl", "max_tokens": 2, "messages": said("Hi")} | fields)
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind)
    assert words in body["error"]["message"]


def test_the_key_may_come_in_either_header(clients):
    official, client = clients
    body = {"model": "owl", "messages": said("Hi")}
    with pytest.raises(anthropic.AuthenticationError) as refused:
        official.with_options(api_key="wrong").messages.count_tokens(**body)
    assert refused.value.body["error"]["type"] == "authentication_error"
    for headers in ({"X-Api-Key": "key"}, {"Authorization": "Bearer key"}):
        assert httpx.post(
            client.base_url.join("/v1/messages/count_tokens"), json=body, headers=headers
        ).is_success
