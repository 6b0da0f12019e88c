"""Each limit holds at its very edge, and no work is spent on what lies far past it.

test_guards.py and test_load.py cover bodies, media and the queue; benchmarks/limits.py measures costs.
"""

import json
from unittest import mock

import pytest
from PIL import Image
from pydantic import ValidationError

from foveal import RequestError, SamplingParams
from foveal.media import sources
from foveal.options.structured_outputs import MAX_GRAMMAR_CHARACTERS
from foveal.prompt.chat_template import ChatTemplate
from foveal.prompt.items import BACKGROUND, Attachment
from foveal.prompt.placeholders import Outline
from foveal.server import service
from foveal.server.exchange import BODIES
from foveal.server.protocol import json_body
from foveal.server.protocol.requests import validated
from foveal.server.protocol.wire import Refusal
from foveal.server.routes.chat import ChatBody
from foveal.server.routes.completions import CompletionBody
from foveal.server.routes.pooling import EmbeddingBody
from foveal.server.routes.responses.body import ResponseBody
from foveal.server.routes.sglang.generate import GenerateBody
from tests.server.client import CHAT, data_url, image, picture, question, refusal, said, served
from tests.support.media_fixtures import card, image_bytes
from tests.support.server import media_host

JSON = {"Content-Type": "application/json"}
COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
BRIEF = {"max_new_tokens": 1}


def nested(depth):
    return {"a": nested(depth - 1) if depth > 1 else 1}


def tools(count):
    return [{"function": {"name": f"f{index}"}} for index in range(count)]


def schema_of_size(size):
    title = "x" * (size - len(json.dumps({"title": ""})))
    return {"type": "json_schema", "json_schema": {"schema": {"title": title}}}


# The route, the field, its limit, and the body for a size.
EDGES = [
    (COMPLETIONS, "prompt", 1023, lambda n: {"prompt": [1] * n, "max_tokens": 1}),
    (CHAT, "response_format", MAX_GRAMMAR_CHARACTERS, lambda n: question(response_format=schema_of_size(n))),
    (CHAT, "tools", 512, lambda n: question(tools=tools(n), tool_choice="none")),
    (CHAT, "stop", 256, lambda n: question(stop=["END"] * n)),
    (CHAT, "stop", 4096, lambda n: question(stop="x" * n)),
    (CHAT, "cache_salt", 1024, lambda n: question(cache_salt="x" * n)),
    (RESPONSES, "metadata", 100, lambda n: {"input": "Hi", "max_output_tokens": 1, "metadata": nested(n)}),
    ("/generate", "rid", 1024, lambda n: {"text": "Hi", "sampling_params": BRIEF, "rid": "x" * n}),
    (
        "/tokenize",
        "messages",
        2**20,
        lambda n: {"messages": said(image(data_url(image_bytes(Image.new("1", (n, 1))))))},
    ),
]


@pytest.mark.parametrize(("path", "field", "limit", "body"), EDGES, ids=[f"{e[1]}-{e[2]}" for e in EDGES])
def test_a_limit_is_met_and_one_more_is_refused_with_its_number(server, path, field, limit, body):
    server.ask(body(limit), path)
    error = refusal(server.post(path, json=body(limit + 1)))
    assert error["param"] == field
    assert str(limit + (field == "prompt")) in error["message"].replace(",", "")


def test_a_batch_has_at_most_1024_prompts():
    assert len(validated(CompletionBody, {"prompt": [[1]] * 1024}).prompts()) == 1024
    for kind, field in ((CompletionBody, "prompt"), (EmbeddingBody, "input"), (GenerateBody, "input_ids")):
        with pytest.raises(RequestError, match=f"^{field} exceeds the limit of 1,024 entries"):
            validated(kind, {field: [[1]] * 1025})


def test_repeated_ids_are_not_read_again_at_every_step():
    params = SamplingParams(stop_token_ids=[2, 1, 2], allowed_token_ids=[3] * 9)
    assert (params.stop_token_ids, params.allowed_token_ids) == ([2, 1], [3])


TURNS = [{"role": "user", "content": ""}] * 2**14
HEAPS = {
    "text": (CHAT, question("<image>" * 2**18)),
    "text in many parts": (CHAT, question(*["x" * 2**12] * (2**8 + 1))),
    "messages": (CHAT, question(messages=TURNS)),
    "parts": (CHAT, question(messages=[{"role": "tool", "content": [""] * 2**15}])),
    "a tool": (CHAT, question(tools=[{"function": {"name": "a", "parameters": {"enum": [""] * 2**15}}}])),
    "input items": (RESPONSES, {"input": TURNS}),
    "an item's parts": ("/v1/embeddings", {"input": {"content": ["a"] * 2**15}}),
    "images": ("/generate", {"text": "", "image_data": ["a"] * (2**15 + 1)}),
    "markers": (COMPLETIONS, {"prompt": "<image>" * 2**18}),
}


@pytest.mark.parametrize("heap", HEAPS)
def test_what_could_never_fit_is_refused_unread(server, heap):
    path, body = HEAPS[heap]
    with (
        mock.patch.object(service, "present_tools", side_effect=AssertionError),
        mock.patch.object(ResponseBody, "messages", side_effect=AssertionError),
        mock.patch.object(Outline, "of_text", side_effect=AssertionError),
    ):
        assert "far more than fit" in refusal(server.post(path, json=body))["message"]


def test_template_arguments_count_and_media_does_not(server):
    with mock.patch.object(ChatTemplate, "render", side_effect=AssertionError):
        reply = server.post(CHAT, json=question(chat_template_kwargs={"notes": [""] * 2**15}))
    assert "far more than fit" in refusal(reply)["message"]
    url = picture(0, 600, 600)
    assert len(url) > 2**20
    output = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}
    assert server.ask({"input": [output], "max_output_tokens": 1}, RESPONSES)["media"]


def list_schemas(schema):
    if isinstance(schema, dict) and schema.get("type") == "list":
        yield schema
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from list_schemas(inner)


def test_a_flood_of_wrong_values_costs_a_few_complaints():
    lists = [schema for body in BODIES for schema in list_schemas(body.__pydantic_core_schema__)]
    assert lists
    assert [schema for schema in lists if not schema.get("fail_fast")] == []
    wrong = {f"field{index}": "" for index in range(100)}
    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({**wrong, **question(logit_bias=wrong)})
    assert [problem["loc"][0] for problem in caught.value.errors()] == ["logit_bias"]


@pytest.mark.parametrize("field", ["metadata", "chat_template_kwargs"])
@pytest.mark.parametrize("value", ["1e999", "[" * 500 + "]" * 500], ids=["infinite", "deep"])
def test_a_value_that_could_not_be_written_out_again_is_refused(server, field, value):
    body = f'{{"input": "Hi", "max_output_tokens": 1, "{field}": {{"a": {value}}}}}'
    assert refusal(server.post(RESPONSES, content=body, headers=JSON))["param"] == field


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_may_be_in_any_encoding_of_json(server, encoding):
    body = json.dumps({"prompt": "東京 🙂"}, ensure_ascii=False).encode(encoding)
    reply = server.post("/tokenize", content=body, headers=JSON)
    assert server.ask({"tokens": reply.json()["tokens"]}, "/detokenize")["prompt"] == "東京 🙂"


def test_a_batch_holds_what_its_prompts_share_only_once(server):
    body = {"text": ["<image>"] * 3, "sampling_params": BRIEF}
    with (
        media_host({"/card": image_bytes(card())}) as host,
        mock.patch.object(sources, "MemoryBlob", wraps=sources.MemoryBlob) as held,
        mock.patch.object(engine := server.service.llm._engine, "_checked", wraps=engine._checked) as checked,
    ):
        assert len(server.ask({**body, "image_data": picture()}, "/generate")) == 3
        assert held.call_count == checked.call_count == 1
        assert len(server.ask({**body, "image_data": f"{host.url}/card"}, "/generate")) == 3
        assert held.call_count == 2


def test_a_shared_source_is_still_read_with_each_prompts_options(server):
    clear = image_bytes(card().convert("RGBA").point(lambda _: 0))
    planner, shared = server.service.llm._engine._planner, {}
    opened = [planner._open(Attachment("image", clear), {BACKGROUND: [v] * 3}, shared) for v in (0, 255)]
    assert [int(each.decode().max()) for each in opened] == [0, 255]


def test_values_and_answers_are_charged_to_the_memory_budget(tiny_smolvlm):
    with served(tiny_smolvlm, {"request_memory_bytes": 400_000}) as server:
        server.ask(question(image(), metadata={"a": [[]] * 100}, n=8))
        for body in (question(metadata={"a": [[]] * 2000}), question(messages=said(""), n=128)):
            assert "request-memory-bytes" in refusal(server.post(CHAT, json=body))["message"]
        # The budget holds some 20 tokens' logprobs. An answer pays for those it has, not for its limit.
        scored = question(logprobs=True, top_logprobs=20, max_tokens=None, ignore_eos=False)
        with server.scripted("Yes."):
            server.ask(scored)
        endless = {**scored, "ignore_eos": True, "n": 2}
        assert refusal(server.post(CHAT, json=endless))["param"] == "logprobs"
        assert "request-memory-bytes" in server.post(CHAT, json={**endless, "stream": True}).text
        server.wait_until_idle()
        assert server.metric("request_success_total", finished_reason="abort") == 4


@pytest.mark.parametrize("escapes", [True, False])
def test_only_strings_beyond_ascii_count_as_wide_text(escapes, monkeypatch):
    monkeypatch.setattr(json_body, "MAX_WIDE_TEXT_BYTES", 50)

    def parsed(body):
        return json_body.json_object(json.dumps(body, ensure_ascii=escapes).encode())

    beside_media = {"path": "C:\\", "media": "A" * 100, "text": "🙂"}
    assert parsed(beside_media) == beside_media
    for body in ({"text": 'a "quote" ' * 10 + "🙂"}, {"texts": ["🙂 and some words"] * 4}):
        with pytest.raises(Refusal, match="50 bytes of text that is not ASCII"):
            parsed(body)
