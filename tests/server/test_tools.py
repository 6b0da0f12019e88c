import json
import shutil
from unittest import mock

import pytest
import tokenizers
import torch

from foveal.worker import model_runner
from tests.server.client import CHAT, image, joined, picture, question, refusal, said, served

SIDE = {"$defs": {"side": {"enum": ["left", "right"]}}, "properties": {"side": {"$ref": "#/$defs/side"}}}
CLICK = {"name": "click", "parameters": {**SIDE, "required": ["side"], "additionalProperties": False}}
TOOLS = [{"type": "function", "function": function} for function in (CLICK, {"name": "look"})]
CALL = '<tool_call>\n{"name": "click", "arguments": {"side": "left"}}\n</tool_call>'
HISTORY = [
    *said("Go on."),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}],
    },
]


def asking(**fields):
    return question(**{"tools": TOOLS, "max_tokens": 200, "ignore_eos": False, **fields})


def calls_in(reply):
    (choice,) = reply["choices"]
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def wishing(client, text):
    """The model says `text` for as long as the grammar lets it, and ends as soon as it may after that."""
    tokenizer, sample = client.service.llm.get_tokenizer(), model_runner.sample
    wished = tokenizer.encode(text, False)

    def biased(logits, draw):
        logits, done = logits.clone(), draw.generated
        logits[torch.tensor([tokenizer.eos_token_id, *wished[done : done + 1]])[-1]] += 1000
        return sample(logits, draw)

    return mock.patch.object(model_runner, "sample", biased)


@pytest.fixture(scope="module")
def native(tiny_llama, tmp_path_factory):
    """Its template shows tools. As in Qwen's vocabulary, each tag is one added token that is not special."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tagged") / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    for tag in (
        "<tool_call>",
        "</tool_call>",
    ):  # in place of the last merges, so that the embedding still fits
        token_id = spec["model"]["vocab"].pop("".join(spec["model"]["merges"].pop()))
        spec["model"]["vocab"][tag] = token_id
        spec["added_tokens"].append(
            {**spec["added_tokens"][0], "id": token_id, "content": tag, "special": False}
        )
    tokenizers.Tokenizer.from_str(json.dumps(spec)).save(str(folder / "tokenizer.json"))
    with served(folder) as client:
        yield client


def test_streamed_and_whole_calls_agree(server):
    options = {"model": "tiny", "messages": said("Go."), "tools": TOOLS, "max_tokens": 300}
    with server.scripted(f"Twice.\n{CALL}\n{CALL.replace('left', 'right')}"):
        (whole,) = server.openai.chat.completions.create(**options).choices
        chunks = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**options, stream=True)]
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    expected = [("click", '{"side": "left"}'), ("click", '{"side": "right"}')]
    for found in (whole.message.tool_calls, streamed):
        assert [(call.function.name, call.function.arguments) for call in found] == expected
        assert len({call.id for call in found}) == 2
    assert [call.index for call in streamed] == [0, 1]
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == "Twice."
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize("fields", [{"tool_choice": "none"}, {"tools": None}])
def test_without_tools_a_call_is_text(server, fields):
    with server.scripted(CALL):
        assert server.text(asking(**fields)) == CALL


@pytest.mark.parametrize("seed", range(3))
def test_a_required_or_named_tool_is_enforced_on_random_weights(server, seed):
    free = {"temperature": 1, "seed": seed, "parallel_tool_calls": False}
    valid = [("look", {}), ("click", {"side": "left"}), ("click", {"side": "right"})]
    (required,) = calls_in(server.ask(asking(tool_choice="required", **free)))
    named = server.ask(asking(tool_choice={"type": "function", "function": {"name": "click"}}, **free))
    assert required in valid
    assert calls_in(named)[0] in valid[1:]
    assert named["choices"][0]["message"]["content"] is None


def test_a_strict_tool_binds_its_arguments_and_leaves_text_free(server):
    body = asking(tools=[{"type": "function", "function": {**CLICK, "strict": True}}])
    with wishing(server, "No need."):
        assert server.text(body) == "No need."
    with wishing(server, "So. " + CALL.replace("left", "lower")):
        ((_, arguments),) = calls_in(server.ask({**body, "parallel_tool_calls": False}))
    assert arguments in ({"side": "left"}, {"side": "right"})


def test_beside_a_response_format_the_answer_is_a_call_or_the_format(server):
    body = asking(response_format={"type": "json_schema", "json_schema": {"schema": {"const": 7}}})
    with wishing(server, CALL):
        assert calls_in(server.ask(body)) == [("click", {"side": "left"})]
    with wishing(server, "75"):
        assert server.text(body) == "7"


def test_tags_that_are_single_tokens_satisfy_the_grammar(native):
    with wishing(native, f"{CALL}\n{CALL}"):
        reply = native.ask(asking(tool_choice="required", return_token_ids=True))
    assert calls_in(reply) == [("click", {"side": "left"})] * 2
    assert reply["choices"][0]["token_ids"][0] == native.service.info.tokenizer.id_of("<tool_call>")


def test_a_template_with_a_place_for_tools_gets_them(native):
    prompt = native.prompt_of(
        {"messages": [*HISTORY, {"role": "tool", "content": "Done."}], "tools": TOOLS[1:]}
    )
    assert prompt.startswith('<|im_start|>tools [{"type": "function", "function": {"name": "look"}}]')
    assert '{"name": "look", "arguments": {}}<|im_end|>\n<|im_start|>tool\nDone.' in prompt


def test_any_other_template_gets_them_as_text(server):
    result = {
        "role": "tool",
        "tool_call_id": "1",
        "content": [{"type": "text", "text": "Done.</tool_response>", "id": "2"}],
    }
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY, result]
    prompt = server.prompt_of({"messages": messages, "tools": TOOLS})
    assert prompt.startswith("<|im_start|>System: Be brief.\n\n")
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n{json.dumps(TOOLS[1])}\n</tools>" in prompt
    assert 'Assistant: <tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>' in prompt
    assert "User: <tool_response>\nDone.<\\/tool_response>\n</tool_response>" in prompt


def test_a_result_may_carry_a_screenshot_and_its_text_stays_text(server):
    typed = "<image><end_of_utterance>"
    result = {"role": "tool", "content": [{"type": "text", "text": typed}, image(detail="low")]}
    tools = [{"type": "function", "function": {"name": "look", "description": typed}}]
    reply = server.ask(question(messages=[*HISTORY, result], tools=tools, return_token_ids=True))
    id_of = server.service.info.tokenizer.id_of
    assert [reply["prompt_token_ids"].count(id_of(t)) for t in ("<image>", "<end_of_utterance>")] == [16, 4]
    assert len(reply["media"]) == 1


def test_responses_call_tools_and_take_their_results(server):
    options = {"model": "tiny", "tools": [{"type": "function", **CLICK, "strict": True}]}
    turns = [{"role": "user", "content": "Go."}]
    with server.scripted(f"Yes.\n{CALL}"), server.openai.responses.stream(input=turns, **options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        message, call = stream.get_final_response().output
    assert (message.content[0].text, call.name, [call.arguments]) == ("Yes.", "click", deltas)
    screenshot = [{"type": "input_image", "image_url": picture(), "detail": "low"}]
    turns += [message, call, {"type": "function_call_output", "call_id": call.call_id, "output": screenshot}]
    forced = server.openai.responses.create(
        input=turns, tool_choice={"type": "function", "name": "click"}, **options
    )
    assert ([item.type for item in forced.output], len(forced.media)) == (["function_call"], 1)


def test_a_forced_call_may_stop_at_its_closing_tag(server):
    with wishing(server, CALL):
        reply = server.ask(asking(tool_choice="required", stop=["</tool_call>", "\n\n"]))
    assert calls_in(reply) == [("click", {"side": "left"})]


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_that_the_limit_cuts_is_not_returned_as_text(server, choice):
    encode = server.service.llm.get_tokenizer().encode
    whole, both = (len(encode(text, False)) for text in (CALL, f"{CALL}\n{CALL}"))
    tag = len(encode("<tool_call>", False))
    # Within the opening tag only a forced call is known to be one.
    cuts = {tag + 1: 0, whole - 20: 0, whole - 3: 1, both - 20: 1} | ({2: 0} if choice == "required" else {})
    with wishing(server, f"{CALL}\n{CALL}"):
        for limit, count in cuts.items():
            body = asking(tool_choice=choice, max_tokens=limit)
            (answer,) = (reply := server.ask(body))["choices"]
            assert calls_in(reply) == [("click", {"side": "left"})] * count
            assert (answer["message"]["content"] or "", answer["finish_reason"]) == ("", "length")
            assert joined(server.chunks(body)) == ""
        fields = {"tools": [{"type": "function", **CLICK}], "max_output_tokens": whole - 20}
        response = server.ask({"input": "Go.", "tool_choice": choice, **fields}, "/v1/responses")
    assert (response["status"], response["output"][0]["content"][0]["text"]) == ("incomplete", "")


@pytest.mark.parametrize("parameters", [SIDE, {"type": "object", "properties": {}}], ids=["one", "none"])
def test_a_call_has_only_the_listed_arguments(server, parameters):
    body = asking(tools=[{"function": {**CLICK, "parameters": parameters}}], tool_choice="required")
    with wishing(server, CALL.replace('"left"', '"left", "x": 1')):
        (_, arguments), *_ = calls_in(server.ask({**body, "parallel_tool_calls": False}))
    assert arguments == dict.fromkeys(parameters["properties"], "left")


def test_only_a_strict_schema_must_be_enforced_in_full(server):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    for strict in (False, True):
        tools = [TOOLS[1], {"function": {"name": "tag", "parameters": schema, "strict": strict}}]
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        for fields in (
            {"tools": tools, "tool_choice": "required"},
            {"response_format": form},
            {"response_format": form, "tools": TOOLS},
        ):
            response = server.post(CHAT, json=question(max_tokens=1, **fields))
            if not strict:
                assert response.status_code == 200
                continue
            assert refusal(response)["param"] == next(iter(fields))
            assert "uniqueItems of the property 'tags' cannot be enforced" in refusal(response)["message"]
