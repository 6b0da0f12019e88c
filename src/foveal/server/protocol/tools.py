"""Turns `response_format`, `tools` and `tool_choice` into the grammar that an answer must follow."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from foveal.errors import RequestError
from foveal.options.sampling import SamplingParams
from foveal.options.unknown_fields import instead
from foveal.parsers.tool_calls import ToolCallParser, ToolSyntax, quoted
from foveal.server.protocol.requests import Fields, SamplingFields
from foveal.server.protocol.types import Listed
from foveal.server.protocol.wire import Json
from foveal.structured_outputs.compiler import json_rule
from foveal.structured_outputs.matcher import GrammarError
from foveal.utils.notices import notice_for_client

MAX_TOOLS = 512
_OF_NO_ARGUMENTS = {"type", "properties", "required", "title", "description"}
FunctionName = Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]


class Function(Fields):
    unsupported = instead("Send parameters.", "input_schema")

    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    unsupported = instead("Send it in function.", "description", "parameters", "strict")

    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[Listed[Tool], Field(max_length=MAX_TOOLS)]


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Fields):
    unsupported = instead('Send it in json_schema, with the type "json_schema".', "schema", "strict")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                'json_schema goes with the type "json_schema", and only so.', "response_format"
            )
        if self.json_schema:
            return {"json": self.json_schema.schema_, "strict": self.json_schema.strict}
        return {"json_object": True} if self.type == "json_object" else None


def format_constraint(response_format: ResponseFormat | None, structured_outputs: Json | None) -> Json | None:
    constraint = response_format.constraint() if response_format else None
    if constraint and structured_outputs is not None:
        raise RequestError(
            "A response format and structured_outputs exclude each other.", "structured_outputs"
        )
    return constraint or structured_outputs


@dataclass(frozen=True)
class ToolUse:
    """What a request lets its answer do with tools."""

    offered: Sequence[Function]
    callable: Sequence[Function]
    must_call: bool
    only_one: bool
    syntax: ToolSyntax
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names that the model may use for them

    @classmethod
    def of(
        cls, functions: Sequence[Function], mode: str, name: str | None, parallel: bool, syntax: ToolSyntax
    ) -> "ToolUse":
        """`mode` is auto, none or required. With `name`, that function is called once."""
        if len({function.name for function in functions}) < len(functions):
            raise RequestError("tools must be functions with distinct names.", "tools")
        offered = [] if mode == "none" else functions
        allowed = [function for function in offered if name in (None, function.name)]
        if mode == "required" and not allowed:
            missing = "has none" if name is None else f"has no function {name!r:.130}"
            raise RequestError(f"tool_choice asks for a call, but tools {missing}.", "tool_choice")
        return cls(offered, allowed, mode == "required", name is not None or not parallel, syntax)

    def definitions(self) -> list[Json]:
        return [
            {"type": "function", "function": each.model_dump(exclude_none=True, exclude={"strict", "type"})}
            for each in self.offered
        ]

    def parser(self) -> ToolCallParser:
        schemas = {function.name: function.parameters for function in self.callable}
        schemas |= {alias: schemas[name] for alias, name in self.aliases.items() if name in schemas}
        return ToolCallParser(self.syntax, schemas, only_first=self.only_one, only_calls=self.must_call)

    def constraint(self, for_text: Json | None) -> Json | None:
        """`for_text` holds for an answer that calls nothing."""
        if not self.callable:
            return for_text
        syntax = self.syntax
        opening = syntax.tag(syntax.open)
        again = syntax.tag(syntax.separator + syntax.open)
        calls = f"{opening} call" + ("" if self.only_one else f" ({again} call)*")
        if for_text is not None:
            answer = _answer_rule(for_text)
            start = calls if self.must_call else f"{calls} | answer\n{answer}"
        elif self.must_call:
            start = calls
        elif any(function.strict for function in self.callable):
            start = "TEXT | lead call" if self.only_one else "(lead call)* TEXT"
            start += f"\n{syntax.lead_rule()}\nTEXT: /(?s:.*)/"
        else:
            return None
        return {"grammar": "\n".join([f"start: {start}", *self._call_rules()])}

    def sampling(
        self, body: SamplingFields, defaults: SamplingParams, for_text: Json | None, **own: Any
    ) -> SamplingParams:
        """With the one grammar that serves both the tools and the answer's format."""
        try:
            params = body.sampling(defaults, structured_outputs=self.constraint(for_text), **own)
        except RequestError as error:
            if self.callable and error.param == "structured_outputs.grammar":  # it is too long
                raise RequestError(f"tools: {error}", "tools") from None
            raise
        self._check_stops(params.stop or ())
        return params

    def _check_stops(self, stops: Sequence[str]) -> None:
        """A call that the server forces must not be cut in the text that the server forces."""
        if not self.must_call:
            return
        framing = [text for function in self.callable for text in self.syntax.forced_text(function.name)]
        for stop in stops:
            is_after_call = (
                stop.removeprefix("\n") == self.syntax.close
            )  # a call is read without its closing tag too
            if not is_after_call and any(stop in text for text in framing):
                raise RequestError(
                    f"stop has {stop!r}, which would cut the call that tool_choice asks for.", "stop"
                )

    @contextmanager
    def explaining(self, params: SamplingParams) -> Iterator[None]:
        """The caller never saw the grammar made for tools, so an error in it is laid at its source."""
        try:
            yield
        except GrammarError as error:
            if self.callable and params.structured_outputs and params.structured_outputs.grammar:
                raise self._explained(error, params.structured_outputs.grammar) from None
            raise

    def _explained(self, error: GrammarError, grammar: str) -> RequestError:
        rule = grammar.split("\n")[error.line - 1].partition(":")[0] if error.line else ""
        cause = error.cause
        if rule == "answer":
            return RequestError(f"The answer's schema: {cause}", "structured_outputs")
        if found := re.match(r"arguments(\d+)", rule, re.IGNORECASE):
            return _refusal(self.callable[int(found[1])], cause)
        both = ", together with the answer's schema" if "\nanswer: " in grammar else ""
        return RequestError(f"tools{both}: {cause}", "tools")

    def _call_rules(self) -> list[str]:
        """Each schema has a rule of its own, which keeps its references rooted in it."""
        heads, rules = [], []
        for index, function in enumerate(self.callable):
            schema = {"type": "object", **(function.parameters or {})}
            if not function.parameters or (
                schema.get("properties") == {} and schema.keys() <= _OF_NO_ARGUMENTS
            ):
                schema.setdefault("additionalProperties", False)
            head, tail = self.syntax.framing(function.name)
            heads.append(f"{quoted(head)} arguments{index}")
            try:
                rules += self.syntax.argument_rules(f"arguments{index}", schema, strict=function.strict)
            except (ValueError, RecursionError) as error:
                raise _refusal(function, str(error)) from None
        return [f"call: ({' | '.join(heads)}) {self.syntax.tag(tail + self.syntax.close)}", *rules]


def note_hosted(kind: str) -> None:
    notice_for_client(f"The tool {kind} is left out, as only its provider could run or describe it.")


def _refusal(function: Function, cause: str) -> RequestError:
    return RequestError(f"tools: the parameters of {function.name!r}: {cause}", "tools")


def _answer_rule(constraint: Json) -> str:
    params = SamplingParams._options["structured_outputs"].checked(constraint)
    if params.json_object or isinstance(params.json, dict):
        return json_rule("answer", params.json or {"type": "object"}, strict=bool(params.strict))
    raise RequestError(
        "Beside tools, structured_outputs may only be json (as an object) or json_object.",
        "structured_outputs",
    )
