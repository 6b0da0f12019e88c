"""Options that hold an answer to a form, or stop one that loops."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from foveal import checks
from foveal.errors import RequestError
from foveal.options import AnyDict, ListOf, NonNegative, Options, Text

MAX_GRAMMAR_CHARACTERS = 1 << 20
_Source = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(Options):
    """Set exactly one."""

    _name = "structured_outputs"

    json: Annotated[_Source | AnyDict | None, "The answer follows this JSON schema."] = None
    json_object: Annotated[bool | None, "The answer is any JSON object."] = None
    regex: Annotated[_Source | None, "The answer matches this regular expression."] = None
    choice: Annotated[ListOf[Text] | None, Field(min_length=1), "The answer is one of these strings."] = None
    grammar: Annotated[_Source | None, "The answer follows this grammar, in Lark or GBNF."] = None

    def _check(self) -> None:
        self._source()

    def _source(self) -> tuple[Literal["json", "regex", "choice", "grammar"], str]:
        values = self._checked_values()
        given = [name for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            checks.refuse(self._name, f"exactly one of {', '.join(values)}", given)
        if self.regex is not None:
            return "regex", self.regex
        if self.grammar is not None:
            return "grammar", self.grammar
        name, value = f"{self._name}.{given[0]}", {"type": "object"} if self.json_object else values[given[0]]
        try:
            source = value if isinstance(value, str) else json.dumps(value)
        except (TypeError, ValueError, RecursionError):
            checks.refuse(name, "a JSON schema", value)
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{name} exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters.", name)
        return "choice" if self.choice else "json", source


@dataclass(frozen=True, kw_only=True)
class RepetitionDetectionParams(Options):
    """Stops an answer that ends in `min_count` copies of a run of tokens."""

    _name = "repetition_detection"

    max_pattern_size: Annotated[int, Field(ge=0, le=1024), "Seek runs up to this length; 0 seeks none."] = 0
    min_pattern_size: Annotated[NonNegative, "Seek runs of at least this many tokens."] = 0
    min_count: Annotated[NonNegative, "Stop at this many copies of a run, which must be 2 or more."] = 0

    def _check(self) -> None:
        super()._check()
        checks.integer(f"{self._name}.min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        checks.integer(f"{self._name}.min_count", self.min_count, 2 if self.max_pattern_size else 0)
