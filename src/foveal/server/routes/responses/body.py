"""A request for a response, and the conversation that its items spell."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from foveal.errors import Place, naming
from foveal.options import checks
from foveal.options.unknown_fields import instead, known_fields
from foveal.parsers.tool_calls import ToolSyntax
from foveal.prompt.conversation import TEXT_FIELDS
from foveal.prompt.inputs import PromptOptions
from foveal.prompt.truncation import Truncation
from foveal.server.protocol import types
from foveal.server.protocol.requests import (
    Body,
    BookkeepingFields,
    Fields,
    MediaFields,
    SamplingFields,
    TemplateFields,
)
from foveal.server.protocol.tools import MAX_TOOLS, JsonSchema, ResponseFormat, ToolUse
from foveal.server.protocol.types import Listed
from foveal.server.protocol.unsupported import limits_other_than
from foveal.server.protocol.wire import Json
from foveal.server.routes.responses.tools import AnyTool, Toolbox, full_name
from foveal.utils.notices import notice_for_client

# Clients send earlier output back as it came. These of its fields never reach a model.
_OF_EARLIER_OUTPUT = (
    "type",
    "id",
    "status",
    "phase",
    "annotations",
    "logprobs",
    "parsed",
    "parsed_arguments",
)
_OF_CHAT_MESSAGES = {
    **instead("Send function_call items.", "tool_calls", "function_call"),
    **instead("Send input_image parts in content.", "images"),
}
_MEDIA_PARTS = {"input_image": "image_url", "input_video": "video_url", "input_file": "file"}


class ChosenFunction(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class PlainFormat(Fields):
    unsupported = instead('Send it with the type "json_schema".', "schema", "json_schema")

    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    format: PlainFormat | SchemaFormat = Field(default=PlainFormat(type="text"), discriminator="type")


class ResponseStreamOptions(Fields):
    include_obfuscation: bool = False


class ResponseBody(Body, SamplingFields, MediaFields, TemplateFields, BookkeepingFields):
    prompt_fields = ("input",)
    spellings = (
        ("max_tokens", "max_output_tokens"),
        ("structured_outputs", "structured_outputs"),
        ("structured_outputs", "text"),
        ("structured_outputs", "tools"),
        ("text", "input"),  # that of a content part
    )
    unsupported: ClassVar = {
        **limits_other_than("max_output_tokens"),
        **instead("Send the whole conversation as input.", "messages", "prompt", "previous_input_messages"),
        **instead("Send text.format.", "response_format"),
        **instead("Send top_logprobs.", "logprobs", "prompt_logprobs"),
    }

    input: str | types.InputItems
    instructions: str | None = None
    max_output_tokens: types.Positive | None = None
    top_logprobs: types.LogprobCount = 0
    include: Listed[str] = Field(default_factory=list)  # all but logprobs belong to items that never come
    stream: bool = False
    stream_options: ResponseStreamOptions | None = None
    text: TextOptions = TextOptions()
    tools: Annotated[Listed[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    background: Annotated[Literal[False], types.exactly(bool)] = False

    def prompt_options(self) -> PromptOptions:
        options = super().prompt_options()
        fitting = Truncation(-1, self.truncation_side or "left") if self.truncation == "auto" else None
        return replace(options, truncation=options.truncation or fitting)

    def tool_use(self, toolbox: Toolbox, syntax: ToolSyntax) -> ToolUse:
        if isinstance(choice := self.tool_choice, str):
            mode, name = choice, None
        else:
            name = full_name(choice.namespace, choice.name)
            mode, name = "required", toolbox.aliases.get(name, name)
        use = ToolUse.of(toolbox.functions, mode, name, self.parallel_tool_calls, syntax)
        return replace(use, aliases=toolbox.aliases)

    def response_format(self) -> ResponseFormat:
        given = self.text.format
        return ResponseFormat(type=given.type, json_schema=given if isinstance(given, JsonSchema) else None)

    def messages(self) -> dict[Place, Json]:
        """Each under the place in this body where it begins."""
        messages: dict[Place, Json] = {}
        if self.instructions:
            messages[Place("instructions")] = {"role": "system", "content": self.instructions}
        if isinstance(self.input, str):
            return {**messages, Place("input"): {"role": "user", "content": self.input}}
        last: Json = {}
        thought = ""
        for index, item in enumerate(self.input):
            with naming("input", index):
                if item.get("type") == "reasoning":
                    thought += _thought(item)
                    continue
                message = _message(item)
            if "tool_calls" in message and last.get("role") == "assistant":
                last.setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn made them
            elif message["role"] == "assistant" and "tool_calls" in last:  # A result must follow its call.
                last["content"] = [*_listed(last["content"]), *_listed(message["content"])]
            else:
                messages[Place("input", index)] = last = message
            if thought and last["role"] == "assistant":
                last["reasoning"] = last.get("reasoning", "") + thought
            elif thought:
                notice_for_client("A reasoning item that no answer follows is not shown to the model.")
            thought = ""
        return messages


def _thought(item: Json) -> str:
    given = checks.items("content", item.get("content") or item.get("summary") or [])
    parts = [checks.mapping("a content part", part) for part in given]
    if not parts:
        notice_for_client("A reasoning item without text is not shown to the model.")
    return "".join(checks.text("text", part.get("text")) for part in parts)


def _message(item: Json) -> Json:
    kind = item.get("type")
    if kind in (None, "message"):
        fields = _own(item, "role", "content")
        return {"role": fields.get("role"), "content": _content(fields.get("content"))}
    if kind in ("function_call", "custom_tool_call"):
        field = "arguments" if kind == "function_call" else "input"
        fields = _own(item, "call_id", "name", "namespace", field)
        name, text = (checks.text(each, fields.get(each)) for each in ("name", field))
        function = {
            "name": full_name(checks.text("namespace", fields.get("namespace", "")), name),
            "arguments": {"input": text} if field == "input" else text,
        }
        call = {"id": fields.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        fields = _own(item, "call_id", "output")
        return {
            "role": "tool",
            "tool_call_id": fields.get("call_id"),
            "content": _content(fields.get("output")),
        }
    return checks.refuse(
        "an item's type", "message, reasoning, function_call, custom_tool_call or a call's output", kind
    )


def _listed(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


def _content(content: object) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_part, checks.items("content", content)))


def _part(given: object) -> Json:
    part = checks.mapping("a content part", given)
    kind = checks.text("a content part's type", part.get("type"))
    if kind in TEXT_FIELDS:
        return {key: value for key, value in part.items() if key == "type" or key not in _OF_EARLIER_OUTPUT}
    if kind not in _MEDIA_PARTS:
        checks.refuse(
            "a content part's type", f"one of input_text, output_text, {', '.join(_MEDIA_PARTS)}", kind
        )
    return {**part, "type": _MEDIA_PARTS[kind]}  # the planner refuses what else it has, such as file_id


def _own(item: Json, *known: str) -> Json:
    return known_fields(item, (*known, *_OF_EARLIER_OUTPUT), _OF_CHAT_MESSAGES)
