"""Thoughts and tool calls in Qwen3.5's and Gemma 4's syntaxes."""

import json
from itertools import groupby, pairwise
from typing import NamedTuple
from unittest import mock

import anthropic
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from foveal import LLM, ConfigError
from foveal.models.qwen3_5.tool_calls import QwenXml
from foveal.parsers.answers import AnswerParser
from foveal.parsers.tool_calls import ToolCall, ToolCallParser
from foveal.worker import model_runner
from tests.server.client import CHAT, Client, question, refusal, said, served
from tests.support.drafts import OFF, accepted, drafts_from, whole
from tests.support.engines import greedy
from tests.support.families import save_family
from tests.support.qwen import qwen_tokenizer, save_qwen_vl
from tests.support.shared import shared_file

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["x"],
}
SCHEMA = {
    "$defs": {"point": POINT | {"additionalProperties": False}},
    "properties": {
        "at": {"$ref": "#/$defs/point"},
        "keys": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 2},
        "label": {"type": "string", "maxLength": 12},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "twice": {"type": "boolean"},
    },
    "required": ["at", "label"],
    "additionalProperties": False,
}
ARGUMENTS = {"at": {"x": 7}, "keys": ["a"], "label": '12 "<,{k:', "note": None, "twice": True}
TOOLS = [{"type": "function", "function": {"name": "click", "parameters": SCHEMA, "strict": True}}]
CALLS = {
    "qwen3.5": '<tool_call>\n<function=click>\n<parameter=at>\n{"x": 7}\n</parameter>\n'
    '<parameter=keys>\n["a"]\n</parameter>\n'
    '<parameter=label>\n12 "<,{k:\n</parameter>\n<parameter=note>\nnull\n</parameter>\n'
    "<parameter=twice>\ntrue\n</parameter>\n</function>\n</tool_call>",
    "gemma-e": '<|tool_call>call:click{at:{x:7},keys:[<|"|>a<|"|>],label:<|"|>12 "<,{k:<|"|>,note:null,'
    "twice:true}<tool_call|>",
}
THOUGHTS = {"qwen3.5": "Let me\nsee.\n</think>\n\n", "gemma-e": "<|channel>thought\nLet me\nsee.\n<channel|>"}


class Model(NamedTuple):
    name: str
    folder: object
    server: Client

    def wishing(self, text):
        """The model says `text` for as long as the grammar lets it, and ends as soon as it may after that."""
        tokenizer, sample = self.server.service.llm.get_tokenizer(), model_runner.sample
        wished = tokenizer.encode(text, False)

        def biased(logits, draw):
            logits = logits.clone()
            logits[[*wished, tokenizer.eos_token_id][min(draw.generated, len(wished))]] += 1000
            return sample(logits, draw)

        return mock.patch.object(model_runner, "sample", biased)

    def message(self, **fields):
        """The whole reply's, which the stream must equal."""
        body = question(**{"max_tokens": 300, "ignore_eos": False, "reasoning_effort": "low"} | fields)
        message = self.server.ask(body)["choices"][0]["message"]
        deltas = [choice["delta"] for chunk in self.server.chunks(body) for choice in chunk["choices"]]
        for name in ("content", "reasoning", "reasoning_content"):
            assert "".join(delta.get(name) or "" for delta in deltas) == (message.get(name) or "")
        assert [call for delta in deltas for call in calls_in(delta)] == calls_in(message)
        return message


def calls_in(message):
    return [
        (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())
    ]


@pytest.fixture(scope="module", params=CALLS)
def model(request, tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("family"), request.param)
    with served(folder, max_model_len=2048) as server:
        yield Model(request.param, folder, server)


def test_thoughts_go_to_their_own_field(model):
    with model.server.scripted(THOUGHTS[model.name] + "A river."):
        message = model.message()
        assert (message["reasoning"], message["content"]) == ("Let me\nsee.", "A river.")
        assert model.message(max_tokens=8)["content"] == ""
    with model.server.scripted("A river."):
        plain = model.message(reasoning_effort="none", messages=said("<think>\n<|channel>"))
    assert plain == {"role": "assistant", "content": "A river."}


def test_a_message_has_a_thinking_block_if_it_asks_for_one(model):
    body = {"model": model.server.service.name, "messages": said("Hi"), "max_tokens": 99}
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    with anthropic.Anthropic(base_url=str(model.server.base_url), api_key="none") as client:
        with model.server.scripted(THOUGHTS[model.name] + "A river."):
            with client.messages.stream(**body, **thinking) as stream:
                streamed = stream.get_final_message()
            whole = client.messages.create(**body, **thinking)
        for thought, answer in (streamed.content, whole.content):
            assert (thought.thinking, answer.text) == ("Let me\nsee.", "A river.")
        del body["max_tokens"]
        counts = [client.messages.count_tokens(**body, **own).input_tokens for own in (thinking, {})]
    efforts = ({"messages": said("Hi"), "reasoning_effort": effort} for effort in ("low", "none"))
    assert counts == [model.server.post("/tokenize", json=each).json()["count"] for each in efforts]
    assert counts[0] != counts[1]


@pytest.mark.parametrize(
    "budget", [{"thinking_token_budget": 30}, {"reasoning": {"max_tokens": 30}, "bad_words": ["zz"]}]
)
def test_thoughts_end_at_their_budget(model, budget):
    thoughts = model.server.service.info.thoughts
    opening = THOUGHTS[model.name].partition("Let")[0]
    asked = {"max_tokens": 60, "return_token_ids": True, "reasoning_effort": "low", **budget}
    with model.wishing(opening + "a" * 30 + f"b{thoughts.marks.open}" * 30):
        [choice] = model.server.ask(question(**asked))["choices"]
        body = {
            "messages": said("Hi"),
            "max_tokens": 60,
            "thinking": {"type": "enabled", "budget_tokens": 30},
        }
        thought, answer = model.server.ask(body | {"temperature": 0}, "/v1/messages")["content"]
    assert (choice["token_ids"].index(thoughts.close), choice["token_ids"].count(thoughts.close)) == (30, 1)
    assert (thought["thinking"], answer["type"]) == (choice["message"]["reasoning"], "text")
    assert set(thought["thinking"]) == {"a"}


def test_stop_strings_are_for_the_answer_unless_one_has_a_mark(model):
    close = model.server.service.info.thoughts.marks.close
    with model.server.scripted(THOUGHTS[model.name] + "A river.\nA sea."):
        messages = [model.message(stop=stop) for stop in (["\n"], ["me", close], [close])]
    assert [(each["reasoning"], each["content"]) for each in messages] == [
        ("Let me\nsee.", "A river."),
        ("Let ", ""),
        ("Let me\nsee.", ""),
    ]


def test_a_response_has_a_reasoning_item(model):
    body = {"model": model.server.service.name, "input": "Hi", "reasoning": {"effort": "low"}}
    with model.server.scripted(THOUGHTS[model.name] + "A river."):
        response = model.server.openai.responses.create(**body)
        events = list(model.server.openai.responses.create(**body, stream=True))
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", "Let me\nsee."),
        ("message", "A river."),
    ]
    assert 5 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert "".join(e.delta for e in events if e.type == "response.reasoning_text.delta") == "Let me\nsee."


def test_a_schema_binds_only_the_answer(model):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA["$defs"]["point"]}}
    with model.wishing(THOUGHTS[model.name] + "A river."):
        message = model.message(response_format=form)
        unthinking = model.message(response_format=form, reasoning_effort="none")
    assert (message["reasoning"], "reasoning" in unthinking) == ("Let me\nsee.", False)
    for each in (message, unthinking):
        jsonschema.validate(json.loads(each["content"]), POINT)


@pytest.mark.parametrize("held", [{"structured_outputs": {"regex": "[ab]{9}"}}, {"thinking_token_budget": 7}])
def test_drafts_change_nothing_around_the_end_of_the_thoughts(model, held):
    thoughts, options = (
        model.server.service.info.thoughts,
        {"chat_template_kwargs": {"enable_thinking": True}},
    )
    bias = {thoughts.open: 3.5, thoughts.close: 3.5, thoughts.gap or thoughts.close: 3.5}
    params = greedy(60, temperature=1, seed=0, n=8, logit_bias=bias, **held)
    expected = LLM(model.folder, max_model_len=256, speculative_config=OFF).chat(
        said("Hi"), params, **options
    )
    with drafts_from(expected, 4):
        outputs = LLM(model.folder, max_model_len=256).chat(said("Hi"), params, **options)
    assert (whole(outputs), accepted(outputs) > 0) == (whole(expected), True)
    assert any(thoughts.close in answer.token_ids for answer in expected[0].outputs)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_allows_the_models_own_calls(model, choice):
    between = "\n" if model.name == "qwen3.5" else ""
    with model.wishing(THOUGHTS[model.name] + between.join([CALLS[model.name]] * 2)):
        message = model.message(tools=TOOLS, tool_choice=choice, max_tokens=600)
    assert calls_in(message) == [("click", ARGUMENTS)] * 2
    assert (message["reasoning"], message["content"]) == ("Let me\nsee.", None)


def test_a_random_model_is_held_to_the_schema(model):
    choice = {"type": "function", "function": {"name": "click"}}
    body = question(
        tools=TOOLS, tool_choice=choice, temperature=3, seed=0, n=8, max_tokens=400, ignore_eos=False
    )
    for each in model.server.ask(body)["choices"]:
        [(_, arguments)] = calls_in(each["message"])
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("parameters", [None, {"properties": {"any": {}, "tree": {"$ref": "#"}}}])
def test_schemas_that_say_little_compile(model, parameters):
    tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
    call = {
        "qwen3.5": "<tool_call>\n<function=look>\n</function>\n</tool_call>",
        "gemma-e": "<|tool_call>call:look{}<tool_call|>",
    }
    with model.wishing(call[model.name]):
        assert calls_in(model.message(tools=tools, tool_choice="required", reasoning_effort="none")) == [
            ("look", {})
        ]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"type": "string", "pattern": "a"}, "pattern cannot be enforced"),
        ({"$ref": "#/x"}, "leads to no"),
        (3, "not a schema"),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 2}, "more than 4096 alternatives"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, node, cause):
    function = {"name": "f", "parameters": {"properties": {"a": node}}, "strict": True}
    error = refusal(
        model.server.post(CHAT, json=question(tools=[{"type": "function", "function": function}]))
    )
    assert (error["param"], cause in error["message"]) == ("tools", True)


@settings(max_examples=150)
@given(st.data())
def test_the_parts_do_not_depend_on_the_cuts(model, data):
    service, call = model.server.service, CALLS[model.name]
    marks = service.info.thoughts.marks
    fragments = [marks.open, marks.close, "thought\n", call, call[:30], call[30:], "<", "\n", " ", "a"]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=9)))
    prompt = data.draw(st.sampled_from([[], [service.info.thoughts.open]]))

    def parsed(cuts):
        calls = ToolCallParser(service.call_syntax, {"click": SCHEMA})
        parser, pieces = AnswerParser(calls, service.info.thoughts, prompt), []
        for start, end in pairwise([0, *cuts, None]):
            pieces += parser.push(text[start:end], is_last=end is None)
        runs = groupby(pieces, type)
        return [(kind, list(run) if kind is ToolCall else "".join(map("".join, run))) for kind, run in runs]

    assert parsed([]) == parsed(range(len(text) + 1))


@pytest.mark.parametrize(
    ("node", "text", "value"),
    [
        ({"type": "string"}, "007\n</tool_call>", "007\n</tool_call>"),
        ({"type": "string"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["number", "string"]}, "NaN", "NaN"),
        ({}, "[1]", [1]),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(node, text, value):
    spelt = f"\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n"
    [call] = ToolCallParser(QwenXml(None), {"f": {"properties": {"a": node}}}).push(
        f"<tool_call>{spelt}</tool_call>"
    )
    assert json.loads(call.arguments) == {"a": value}


@pytest.mark.parametrize(("name", "syntax"), [("qwen3.5-moe", "qwen3.5"), ("gemma-e", "gemma-e")])
def test_the_published_templates_write_back_what_was_read(tmp_path, name, syntax):
    call = {"id": "1", "type": "function", "function": {"name": "click", "arguments": json.dumps(ARGUMENTS)}}
    turns = [
        *said("Go on."),
        {"role": "assistant", "reasoning": "Let me\nsee.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Clicked."},
    ]
    with served(save_family(tmp_path, name, published=True), max_model_len=4096) as server:
        prompt = server.prompt_of({"messages": turns, "tools": TOOLS, "reasoning_effort": "high"})
        with server.scripted(THOUGHTS[syntax].removeprefix("<|channel>thought\n") + "Done."):
            message = server.ask(
                question(messages=turns, reasoning_effort="high", max_tokens=99, ignore_eos=False)
            )
    assert THOUGHTS[syntax] + CALLS[syntax] in prompt
    assert "Clicked." in prompt
    assert message["choices"][0]["message"]["content"] == "Done."


@pytest.fixture(scope="module")
def plain_family(tmp_path_factory):
    """Qwen3-VL, which names no syntax, with Qwen3.5's tags and template."""
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "</tool_response>")]
    )
    folder = save_qwen_vl(tmp_path_factory.mktemp("plain"), "3", tokenizer=tokenizer)
    template = shared_file("checkpoints/Qwen3.5-0.8B/chat_template.jinja").read_text()
    with served(folder, chat_template=template, hf_overrides={"max_position_embeddings": 4096}) as server:
        yield Model("qwen3.5", folder, server)


def test_the_template_tells_the_syntaxes_of_a_family_that_has_none(plain_family):
    with plain_family.server.scripted(THOUGHTS["qwen3.5"] + CALLS["qwen3.5"]):
        message = plain_family.message(tools=[{"function": {"name": "click", "parameters": SCHEMA}}])
    assert (message["reasoning"], calls_in(message)) == ("Let me\nsee.", [("click", ARGUMENTS)])


def test_a_result_cannot_close_its_own_tag(plain_family):
    server, text = plain_family.server, "A</tool_response>B"
    body = {"messages": [*said("Go."), {"role": "tool", "content": text}]}
    closing = server.service.info.tokenizer.id_of("</tool_response>")
    assert server.ask(body, "/tokenize")["tokens"].count(closing) == 1
    assert text in server.prompt_of(body)


def test_a_parser_needs_its_tokens(tiny_llama):
    with pytest.raises(ConfigError, match="reasoning_parser='qwen3' needs the tokens <think>"):
        LLM(tiny_llama, reasoning_parser="qwen3")
