"""The fields of a request in Anthropic's form."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from foveal.errors import RequestError
from foveal.options.unknown_fields import instead
from foveal.parsers.tool_calls import ToolSyntax
from foveal.server.protocol import types
from foveal.server.protocol.requests import (
    Body,
    BookkeepingFields,
    Fields,
    MediaFields,
    SamplingFields,
    TemplateFields,
)
from foveal.server.protocol.tools import (
    MAX_TOOLS,
    Function,
    FunctionName,
    JsonSchema,
    ResponseFormat,
    ToolUse,
    note_hosted,
)
from foveal.server.protocol.types import Listed
from foveal.server.protocol.unsupported import limits_other_than
from foveal.server.protocol.wire import Json


class CustomTool(Fields):
    unsupported = instead("Send input_schema.", "parameters", "function") | instead(
        "Put it in the description.", "input_examples"
    )

    type: Literal["custom"] = "custom"  # Anthropic's own have no schema.
    name: FunctionName
    description: str | None = None
    input_schema: Json
    strict: bool = False
    cache_control: Json | None = None
    defer_loading: bool = False

    def function(self) -> Function:
        return Function(
            name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )


class HostedTool(Fields):
    """It would run on Anthropic's servers."""

    type: Annotated[
        str, Field(pattern=r"^(web_search|web_fetch|code_execution|tool_search_tool|advisor)\w{0,40}$")
    ]
    name: str | None = None


# Tried as a hosted tool too, a custom one would have its fields logged as having no effect.
_AnyTool = Annotated[CustomTool | HostedTool, Field(union_mode="left_to_right")]


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # Newer clients say the last for off.
    budget_tokens: types.Positive | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(Body, MediaFields, TemplateFields, BookkeepingFields):
    prompt_fields = ("messages",)
    unsupported: ClassVar = instead(
        "Offer functions in tools, and run them yourself.", "mcp_servers", "container"
    )

    messages: Annotated[Listed[Json], Field(min_length=1)]
    system: str | Listed[Json] | None = None
    tools: Annotated[Listed[_AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: Json | None = None  # every prompt is cached

    def tool_use(self, syntax: ToolSyntax) -> ToolUse:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError('tool_choice has a name if its type is "tool", and only then.', "tool_choice")
        mode = "required" if choice.type in ("any", "tool") else choice.type
        functions = [tool.function() for tool in self.tools if isinstance(tool, CustomTool)]
        hosted = [tool.type for tool in self.tools if isinstance(tool, HostedTool)]
        if hosted and not functions:  # Claude Code would take the answer for the results of a search.
            raise RequestError(
                f"tools[0].type: this server cannot run {hosted[0]}. Offer a function.", "tools"
            )
        for kind in hosted:
            note_hosted(kind)
        return ToolUse.of(functions, mode, choice.name, not choice.disable_parallel_tool_use, syntax)

    def deferred_tools(self) -> set[str]:
        return {tool.name for tool in self.tools if isinstance(tool, CustomTool) and tool.defer_loading}

    def template_variables(self, template: str) -> Json:
        """As at Anthropic, a model thinks only when it is asked to."""
        own: Json = {"reasoning_effort": self.output_config.effort or self.reasoning_effort}
        is_unsaid = self.enable_thinking is None and not (
            self.reasoning_effort or self.reasoning.model_fields_set
        )
        if self.thinking or (is_unsaid and "enable_thinking" in template):
            own["enable_thinking"] = self.thinking is not None and self.thinking.type in (
                "enabled",
                "adaptive",
            )
        return TemplateFields.template_variables(self.model_copy(update=own), template)

    def thought_limit(self) -> Json:
        budget = self.thinking and self.thinking.budget_tokens
        return {"thinking_token_budget": budget} if budget else TemplateFields.thought_limit(self)


class MessagesBody(CountBody, SamplingFields):
    spellings = (
        ("stop", "stop_sequences"),
        ("structured_outputs", "structured_outputs"),
        ("structured_outputs", "output_config"),
        ("structured_outputs", "tools"),
    )
    unsupported: ClassVar = {
        **limits_other_than("max_tokens"),
        **instead("Send output_config.format.", "response_format", "output_format"),
        **instead("Send the request to /v1/chat/completions.", "logprobs", "top_logprobs", "prompt_logprobs"),
    }

    max_tokens: types.Positive
    stop_sequences: Listed[str] = Field(default_factory=list)
    stream: bool = False

    def response_format(self) -> ResponseFormat | None:
        if (given := self.output_config.format) is None:
            return None
        return ResponseFormat(type="json_schema", json_schema=JsonSchema(schema=given.schema_))
