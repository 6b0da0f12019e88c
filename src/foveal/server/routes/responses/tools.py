"""The kinds of tool that a response may be offered. The model sees each as a plain function."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from foveal.errors import RequestError
from foveal.parsers.tool_calls import ToolCall
from foveal.server.protocol.requests import Fields
from foveal.server.protocol.tools import MAX_TOOLS, Function, FunctionName, note_hosted
from foveal.server.protocol.types import Listed
from foveal.server.protocol.wire import Json


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class TextTool(Fields):
    """It takes one text, such as a patch."""

    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: TextFormat | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: FunctionName
    description: str | None = None
    tools: Annotated[
        Listed[Annotated[FunctionTool | TextTool, Field(discriminator="type")]], Field(max_length=MAX_TOOLS)
    ]


class ProvidersTool(Fields):
    """OpenAI's servers would run it, or its models know it without a schema."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "tool_search",
        "code_interpreter",
        "image_generation",
        "mcp",
        "computer",
        "computer_use_preview",
        "shell",
        "local_shell",
        "apply_patch",
    ]


AnyTool = Annotated[FunctionTool | TextTool | Namespace | ProvidersTool, Field(discriminator="type")]


class _Entry(NamedTuple):
    tool: FunctionTool | TextTool
    namespace: str | None


class Toolbox:
    """`aliases` lets the model leave out a namespace, where the bare name can mean only one tool."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self.functions: list[Function] = []
        self._entries: dict[str, _Entry] = {}
        for tool in tools:
            if isinstance(tool, ProvidersTool):
                note_hosted(tool.type)
            elif isinstance(tool, Namespace):
                for index, member in enumerate(tool.tools):
                    about = f"The {tool.name} tools: {tool.description}" if tool.description else None
                    self._add(member, tool.name, None if index else about)
            else:
                self._add(tool, None, None)
        uses = Counter(entry.tool.name for entry in self._entries.values())
        self.aliases = {
            tool.name: name
            for name, (tool, _) in self._entries.items()
            if uses[tool.name] == 1 and tool.name not in self._entries
        }

    def item_for(self, call: ToolCall) -> Json:
        """The fields of the output item that asks for it."""
        tool, namespace = self._entries[self.aliases.get(call.name, call.name)]
        names = {"name": tool.name, **({"namespace": namespace} if namespace else {})}
        if isinstance(tool, FunctionTool):
            return {"type": "function_call", **names, "arguments": call.arguments}
        match list(json.loads(call.arguments).values()):
            case [str(text)]:
                return {"type": "custom_tool_call", **names, "input": text}
        return {"type": "custom_tool_call", **names, "input": call.arguments}

    def _add(self, tool: FunctionTool | TextTool, namespace: str | None, heading: str | None) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise RequestError(f"tools exceeds the limit of {MAX_TOOLS}, with those in namespaces.", "tools")
        name = full_name(namespace, tool.name)
        description = "\n\n".join(filter(None, (heading, tool.description))) or None
        function = (
            tool if isinstance(tool, FunctionTool) else Function(name=tool.name, parameters=_text(tool))
        )
        self.functions.append(function.model_copy(update={"name": name, "description": description}))
        self._entries[name] = _Entry(tool, namespace)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _text(tool: TextTool) -> Json:
    about = "The tool's whole input, as plain text."
    if tool.format and tool.format.definition:
        about += f" It must follow this grammar ({tool.format.syntax}):\n{tool.format.definition}"
    properties = {"input": {"type": "string", "description": about}}
    return {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}
