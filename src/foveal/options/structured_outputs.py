"""Options that hold an answer to a form, or stop one that loops."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from foveal.errors import RequestError
from foveal.options import checks
from foveal.options.base import AnyDict, ListOf, NonNegative, Options, Text
from foveal.options.grammar_spec import GrammarSpec
from foveal.options.unknown_fields import instead, known_fields

MAX_GRAMMAR_CHARACTERS = 1 << 20
_Source = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]
FORMS = ("json", "json_object", "regex", "choice", "grammar")
_UNSUPPORTED = {
    **instead("Send a Lark or GBNF grammar as grammar.", "structural_tag", "ebnf"),
    **instead("Send disable_any_whitespace.", "whitespace_pattern"),
}


class _OfARequest(Options):
    @classmethod
    def _fields_in(cls, given: object) -> Mapping[str, Any]:
        return known_fields(checks.mapping(cls._name, given), cls._options, _UNSUPPORTED)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(_OfARequest):
    """Set exactly one of the first five."""

    _name = "structured_outputs"

    json: Annotated[_Source | AnyDict | None, "The answer follows this JSON schema."] = None
    json_object: Annotated[bool | None, "The answer is any JSON object."] = None
    regex: Annotated[_Source | None, "The answer matches this regular expression."] = None
    choice: Annotated[ListOf[Text] | None, Field(min_length=1), "The answer is one of these strings."] = None
    grammar: Annotated[_Source | None, "The answer follows this grammar, in Lark or GBNF."] = None
    strict: Annotated[bool | None, "Refuse a schema with a keyword that cannot be enforced."] = None
    disable_any_whitespace: Annotated[bool | None, "Write JSON on one line, with fixed spaces."] = None

    def _check(self) -> None:
        self._source()

    def _source(self) -> GrammarSpec:
        values = self._checked_values()
        given = [name for name in FORMS if values[name] is not None and values[name] is not False]
        if len(given) != 1:
            checks.refuse(self._name, f"exactly one of {', '.join(FORMS)}", given)
        if self.regex is not None:
            return GrammarSpec("regex", self.regex)
        if self.grammar is not None:
            return GrammarSpec("grammar", self.grammar)
        name, value = f"{self._name}.{given[0]}", {"type": "object"} if self.json_object else values[given[0]]
        try:
            source = value if isinstance(value, str) else json.dumps(value)
        except (TypeError, ValueError, RecursionError):
            checks.refuse(name, "a JSON schema", value)
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{name} exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters.", name)
        return GrammarSpec(
            "choice" if self.choice else "json", source, bool(self.strict), bool(self.disable_any_whitespace)
        )


@dataclass(frozen=True, kw_only=True)
class RepetitionDetectionParams(_OfARequest):
    """Stops an answer that ends in `min_count` copies of a run of tokens."""

    _name = "repetition_detection"

    max_pattern_size: Annotated[int, Field(ge=0, le=1024), "Seek runs up to this length; 0 seeks none."] = 0
    min_pattern_size: Annotated[NonNegative, "Seek runs of at least this many tokens."] = 0
    min_count: Annotated[NonNegative, "Stop at this many copies of a run, which must be 2 or more."] = 0

    def _check(self) -> None:
        super()._check()
        checks.integer(f"{self._name}.min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        checks.integer(f"{self._name}.min_count", self.min_count, 2 if self.max_pattern_size else 0)
