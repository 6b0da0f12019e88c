"""Options that hold an answer to a form, or stop one that loops."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from foveal import checks
from foveal.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_PATTERN_SIZE = 1024
_Options = TypeVar("_Options", "StructuredOutputsParams", "RepetitionDetectionParams")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Set exactly one."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        self._source()

    def _source(self) -> tuple[Literal["json", "regex", "choice", "grammar"], str]:
        given = [
            field.name
            for field in fields(self)
            if getattr(self, field.name) is not None
            and (field.name != "json_object" or self.json_object is not False)
        ]
        if len(given) != 1:
            checks.refuse(
                "structured_outputs", "exactly one of json, json_object, regex, choice, grammar", given
            )
        name = f"structured_outputs.{given[0]}"
        if given == ["json_object"]:
            checks.boolean(name, self.json_object)
            return "json", '{"type": "object"}'
        if self.choice is not None:
            choices = [checks.text(name, choice) for choice in checks.items(name, self.choice)]
            if not choices:
                checks.refuse(name, "a list with at least one string", self.choice)
            return "choice", _bounded(name, json.dumps(choices))
        if self.regex is not None:
            return "regex", _bounded(name, self.regex)
        if self.grammar is not None:
            return "grammar", _bounded(name, self.grammar)
        try:
            schema = self.json if isinstance(self.json, str) else json.dumps(checks.mapping(name, self.json))
        except (TypeError, ValueError, RecursionError):
            checks.refuse(name, "a JSON schema", self.json)
        return "json", _bounded(name, schema)


@dataclass(frozen=True, kw_only=True)
class RepetitionDetectionParams:
    """Stops an answer that ends in `min_count` copies of a run of tokens. `max_pattern_size=0` is off."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        prefix = "repetition_detection."
        checks.integer(prefix + "max_pattern_size", self.max_pattern_size, 0, MAX_PATTERN_SIZE)
        checks.integer(prefix + "min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        checks.integer(prefix + "min_count", self.min_count, 2 if self.max_pattern_size else 0)


def from_dict(kind: type[_Options], name: str, value: object) -> _Options | None:
    if value is None or isinstance(value, kind):
        return value
    return kind(**checks.mapping(name, value, [field.name for field in fields(kind)]))


def _bounded(name: str, text: object) -> str:
    source = checks.text(name, text)
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"{name} exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters.", name)
    return source
