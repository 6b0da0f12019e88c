"""What coding agents send, to the published templates of Qwen3.5 and Gemma 4."""

import json
import re
from typing import Literal

import pydantic
import pytest

from foveal import LLM
from tests.server.client import CHAT, question, refusal, said, served
from tests.support.engines import greedy
from tests.support.families import save_family
from tests.support.shared import shared_file

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
LOOK = {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": LOOK}]
CALLED = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "A river."}


def call_of(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    template = shared_file("checkpoints/Qwen3.5-0.8B/chat_template.jinja").read_text()
    folder = save_family(tmp_path_factory.mktemp("qwen"), "qwen3.5")
    with served(folder, max_model_len=8192, chat_template=template) as server:
        yield server


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("gemma"), "gemma-e")
    with served(folder, {"trust_request_chat_template": True}, max_model_len=2048) as server:
        yield server


def last_prompt(server, body, path):
    """That which the engine got for a request."""
    prompts, add = [], server.core.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            server.core, "add", lambda request: (prompts.append(request.prepared.text), add(request))
        )
        server.ask(body, path)
    return prompts[-1]


def test_a_call_before_the_end_of_the_thoughts_reaches_each_client(qwen):
    thinking = {"reasoning_effort": "low", "max_tokens": 200}
    with qwen.scripted("Hm.\n" + call_of("look", at="it")):
        [choice] = qwen.ask({"messages": said("Go."), "tools": TOOLS, **thinking})["choices"]
        tools = [{"name": "look", "input_schema": LOOK["parameters"]}]
        message = qwen.ask({"messages": said("Go."), "tools": tools, **thinking}, MESSAGES)
    assert (choice["finish_reason"], choice["message"]["reasoning"]) == ("tool_calls", "Hm.")
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"at": "it"}'}
    assert (message["stop_reason"], message["content"][1]["input"]) == ("tool_use", {"at": "it"})


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    "file",
    ["E2B-it/chat_template.jinja", "E2B-it/chat_template.older.jinja", "26B-A4B/chat_template.31B-it.jinja"],
)
def test_gemma_answers_a_result_within_a_model_turn(gemma, file, thinks):
    def prompt(*messages):
        template = shared_file(f"checkpoints/gemma-4-{file}").read_text()
        return gemma.prompt_of({"messages": messages, "chat_template": template, "enable_thinking": thinks})

    opening = prompt(*said("Go.")).partition("Go.")[2]
    asking = {"role": "assistant", "tool_calls": [CALLED]}
    assert opening.startswith("<turn|>\n<|turn>model\n")
    assert prompt(*said("Go."), asking | {"content": "I will look."}, RESULT).endswith(
        "I will look." + opening
    )
    assert "<turn|>" not in prompt(*said("Go."), asking, RESULT).rpartition("<|turn>model")[2]


def test_gemma_sees_all_of_a_schema(gemma, tmp_path):
    class Place(pydantic.BaseModel):
        street: str = pydantic.Field(description="With its number.")
        within: "Place | None"

    class Trip(pydantic.BaseModel):
        start: Place
        seats: Literal[2, 4]
        note: str | None
        days: int = pydantic.Field(7, le=30)
        costs: dict[str, float]

    llm = LLM(save_family(tmp_path, "gemma-e"), max_model_len=4096)

    def declared(parameters):
        template = shared_file("checkpoints/gemma-4-E2B-it/chat_template.jinja").read_text()
        tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]
        prompt = gemma.prompt_of({"messages": said("Go."), "tools": tools, "chat_template": template})
        [own] = llm.chat(said("Go."), greedy(1), tools=tools, chat_template=template)
        assert own.prompt == prompt
        return prompt.replace('<|"|>', "'")

    prompt = declared(Trip.model_json_schema())
    for text in (
        "start:{properties:{street:{description:'With its number.',type:'STRING'}",
        """within:{description:'{"$ref": "#/$defs/Place"}',nullable:true""",
        """go{description:'{"$defs": {"Place": """,
        """seats:{description:'{"enum": [2, 4]}',type:'INTEGER'}""",
        "note:{nullable:true,type:'STRING'}",
        """days:{description:'{"default": 7, "maximum": 30}',type:'INTEGER'}""",
        """costs:{description:'{"additionalProperties": {"type": "number"}}',properties:{},type:'OBJECT'}""",
    ):
        assert text in prompt
    assert "at:{type:''}" in declared({"properties": {"at": {"$ref": "#/nowhere"}}})


def test_a_system_message_in_parts_is_shown_as_text(gemma):
    template = shared_file("checkpoints/gemma-4-E2B-it/chat_template.older.jinja").read_text()
    messages = [said("A", "B")[0] | {"role": "system"}, *said("Go.")]
    assert "system\nA\nB<turn|>" in gemma.prompt_of({"messages": messages, "chat_template": template})


def test_a_result_that_gemmas_template_would_drop_is_refused(gemma):
    template = shared_file("checkpoints/gemma-4-E2B-it/chat_template.jinja").read_text()
    response = gemma.post(CHAT, json=question(messages=[*said("Go."), RESULT], chat_template=template))
    assert "right after its call" in refusal(response)["message"]


def test_a_call_that_the_template_would_drop_is_refused(qwen):
    response = qwen.post(CHAT, json=question(messages=[said("Go.")[0] | {"tool_calls": [CALLED]}]))
    assert "leave out part of a message whose role is user" in refusal(response)["message"]


@pytest.mark.parametrize(
    "fields", [{"documents": [{"text": "A"}]}, {"chat_template_kwargs": {"documents": [{"text": "A"}]}}]
)
def test_documents_that_the_template_ignores_are_refused(qwen, fields):
    assert "no place for documents" in refusal(qwen.post(CHAT, json=question(**fields)))["message"]
    qwen.ask(question(documents=[]))


def test_a_system_note_in_each_turn_stays_there_and_the_chat_stays_cached(qwen):
    body = {"system": "Be brief.", "max_tokens": 1, "thinking": {"type": "adaptive"}}
    messages, length = said("Go on. " * 20), 0
    for turn in range(3):
        messages.append({"role": "system", "content": f"Note {turn}."})
        usage = qwen.ask({**body, "messages": messages}, MESSAGES)["usage"]
        assert usage["cache_read_input_tokens"] >= length - 32  # The answer's opening, and part of a page.
        length = usage["input_tokens"] + usage["cache_read_input_tokens"]
        thought = {"type": "thinking", "thinking": f"Thought {turn}."}
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": f"Result {turn}."}
        messages += [{"role": "assistant", "content": [thought, call]}, *said(result)]
    prompt = last_prompt(qwen, {**body, "messages": messages}, MESSAGES)
    places = [prompt.index(f"{kind} {turn}.") for turn in range(3) for kind in ("Note", "Thought", "Result")]
    assert places == sorted(places)


def test_results_are_shown_in_the_order_of_their_calls(qwen):
    calls = {"role": "assistant", "tool_calls": [CALLED | {"id": each} for each in "abc"]}
    results = [{"role": "tool", "tool_call_id": each, "content": f"Of {each}."} for each in "cab"]
    prompt = qwen.prompt_of({"messages": [*said("Go."), calls, *results, *said("Of d.")]})
    assert re.findall(r"Of (\w)\.", prompt) == [*"abcd"]


CODEX = [
    {"type": "function", **LOOK, "strict": False},
    {"type": "web_search", "external_web_access": False},
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"},
    },
    {
        "type": "namespace",
        "name": "goals",
        "description": "They last.",
        "tools": [{"type": "function", "name": name, "strict": False} for name in ("look", "start")],
    },
]


def test_namespaces_and_custom_tools_are_called_and_a_hosted_one_is_left_out(qwen, caplog):
    names = "look", "goals__look", "start"
    options = {"model": "tiny", "tools": CODEX, "input": [{"role": "user", "content": "Go."}]}
    with (
        qwen.scripted("\n".join([*map(call_of, names), call_of("patch", input='+ "a"\n- b')])),
        qwen.openai.responses.stream(**options) as stream,
    ):
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        calls = stream.get_final_response().output
    assert [(call.type, call.namespace, call.name) for call in calls] == [
        ("function_call", None, "look"),
        ("function_call", "goals", "look"),
        ("function_call", "goals", "start"),
        ("custom_tool_call", None, "patch"),
    ]
    assert [calls[-1].input] == deltas == ['+ "a"\n- b']
    assert "web_search is left out" in caplog.text
    items = [call.model_dump(exclude_none=True) for call in calls]
    items += [{"role": "assistant", "content": "Wait."}]
    items += [{"type": f"{c.type}_output", "call_id": c.call_id, "output": "Done."} for c in calls]
    body = {**options, "input": [*options["input"], *items], "max_output_tokens": 1}
    offer, _, history = last_prompt(qwen, body, RESPONSES).partition("Go.")
    assert [text in offer for text in ("goals__start", "They last.", "a: b", "web_search")] == [1, 1, 1, 0]
    assert call_of("goals__start") + "\n" + call_of("patch", input='+ "a"\n- b') in history
    assert (history.count("Done."), history.count("<|im_start|>assistant")) == (4, 2)


def test_the_recorded_shapes_of_both_agents_are_served(qwen, caplog):
    codex, claude = json.loads(shared_file("faults/published/agent_request_shapes.json").read_text()).values()
    messages = [{"role": role, "content": "Hi"} for role in codex.pop("input_roles")]
    assert qwen.ask({**codex, "input": messages, "max_output_tokens": 1, "stream": False}, RESPONSES)[
        "output"
    ]
    messages = [{"role": role, "content": "Hi"} for role in claude.pop("roles")[:-1]]
    messages.append(claude.pop("last_message"))
    tools = [tool | {"input_schema": {"type": "object"}} for tool in claude["tools"]]
    tools.append({"type": "web_search_20250305", "name": "web_search"})
    body = {**claude, "messages": messages, "tools": tools, "max_tokens": 1, "stream": False}
    top, _, loaded = last_prompt(qwen, body, MESSAGES).partition("The tool WebFetch is available.")
    assert ["WebFetch" in top, "DeferredToolPlaceholder" in top, '"name": "WebFetch"' in loaded] == [0, 1, 1]
    assert "input_schema" not in caplog.text
    quiet = last_prompt(qwen, body | {"thinking": {"type": "between_tools"}}, MESSAGES)
    assert quiet.endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "system", "content": "A river."}],
        [{"role": "assistant", "tool_calls": [CALLED]}, RESULT],
        said("<tool_response>A river.</tool_response>"),
        [*said("Hi"), {"role": "assistant", "refusal": "A river."}, *said("Why?")],
        [*said("Hi"), {"role": "assistant", "content": "A river. Use <think> and </think>."}, *said("Why?")],
    ],
)
def test_what_qwens_template_would_refuse_or_drop_is_shown(qwen, messages):
    assert "A river." in last_prompt(qwen, question(messages=messages), CHAT)
