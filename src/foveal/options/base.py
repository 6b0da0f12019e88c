"""Options that are declared once, as fields of a dataclass:

    top_p: Annotated[float, Field(gt=0, le=1), "A sentence of help."] = 1.0

Their checks, their flags and their part of the OpenAPI document all derive from that line.
"""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, Field, GetPydanticSchema, InstanceOf, WithJsonSchema

from foveal.errors import ConfigError, RequestError
from foveal.options import checks
from foveal.options.unknown_fields import FieldError

Schema = dict[str, Any]
_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")
_NOUNS = {"boolean": "true or false", "string": "a string", "array": "a list", "object": "a dict"}
_SAID_BY_SCHEMA = ("_type", "instance_of", "literal_error", "finite_number", "greater_than", "than_equal")
_STRICT = pydantic.ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


def _plain(value: Any) -> Any:
    """Strict pydantic refuses NumPy's integers, yet takes tensors and NumPy's booleans for floats."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        return value
    return int(value) if isinstance(value, Integral) else value if isinstance(value, Real) else object()


def _plain_entries(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [entry if type(entry) is int else _plain(entry) for entry in value]  # there may be millions
    return {key: _plain(entry) for key, entry in value.items()} if isinstance(value, Mapping) else value


def checked_as(kind: Any) -> GetPydanticSchema:
    """Has pydantic check a type other than the one that code sees."""
    return GetPydanticSchema(lambda own, build: build(kind[get_args(own)] if get_args(own) else kind))


# A million bad entries cost one complaint. Before pydantic 2.14, `Field` sets this for lists only.
_FAIL_FAST = GetPydanticSchema(lambda own, build: {**build(own), "fail_fast": True})
ListOf = Annotated[Sequence[_Entry], checked_as(list), _FAIL_FAST, BeforeValidator(_plain_entries)]
DictOf = Annotated[Mapping[_Key, _Entry], checked_as(dict), _FAIL_FAST, BeforeValidator(_plain_entries)]
AnyDict = InstanceOf[Mapping[str, Any]]  # kept as it is, for the code that reads it to check
Text = Annotated[str, Field(min_length=0)]  # to measure it, pydantic has to refuse lone surrogates
Positive = Annotated[int, Field(ge=1)]
NonNegative = Annotated[int, Field(ge=0)]


class Option:
    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        self.name, self.annotation, self.default = name, annotation, default
        self.help: str = get_args(annotation)[-1]

    @cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self.annotation, config=_STRICT)

    @cached_property
    def schema(self) -> Schema:
        return {**self._adapter.json_schema(), "description": self.help}

    def checked(self, value: object) -> Any:
        """The value in its plain type."""
        try:
            return self._adapter.validate_python(_plain(value))
        except pydantic.ValidationError as error:
            raise refusal(error, self.name, value, self.schema) from None


class Options:
    """The base of a dataclass of options. A field whose annotation ends in no help is left alone."""

    _options: ClassVar[dict[str, Option]] = {}
    _name: ClassVar[str] = ""  # of the option that holds it, if one does
    _is_config: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._options = cls._options | {
            name: Option(f"{cls._name}.{name}".removeprefix("."), annotation, getattr(cls, name, None))
            for name, annotation in inspect.get_annotations(cls).items()
            if isinstance(getattr(annotation, "__metadata__", [None])[-1], str)
        }

    def __post_init__(self) -> None:
        try:
            self._check()
        except RequestError as error:
            raise (ConfigError(str(error)) if self._is_config else error) from None

    def _check(self) -> None:
        """Subclasses add the rules that involve more than one field."""
        self._checked_values()

    def _checked_values(self) -> dict[str, Any]:
        return {name: option.checked(getattr(self, name)) for name, option in self._options.items()}

    def _make_plain(self) -> None:
        for name, value in self._checked_values().items():
            setattr(self, name, value)

    @classmethod
    def _fields_in(cls, given: object) -> Mapping[str, Any]:
        return checks.mapping(cls._name, given, cls._options)

    @classmethod
    def _schema(cls) -> WithJsonSchema:
        properties = {name: option.schema for name, option in cls._options.items()}
        return WithJsonSchema({"type": "object", "properties": properties})

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, build: Any) -> Any:
        """As the type of another option, it may be given as a dict."""

        def made(value: object) -> Options:
            return value if isinstance(value, cls) else cls(**cls._fields_in(value))

        return build(Annotated[Any, BeforeValidator(made), cls._schema()])


def forms(schema: Schema, root: Schema) -> list[Schema]:
    """The alternatives that a JSON schema allows, apart from null."""
    if "$ref" in schema:
        return forms(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [form for member in members for form in forms(member, root)]
    return [] if schema.get("type") == "null" else [schema]


def refusal(error: pydantic.ValidationError, name: str, value: Any, root: Schema) -> RequestError:
    """Words what pydantic found in `value`, whose schema is `root`. A whole body has no `name`."""
    problems = error.errors(include_url=False)
    # Of a union's complaints, one of length, or else the deepest, is about the form that was meant.
    problem = max(
        (p for p in problems if name or p["loc"][:1] == problems[0]["loc"][:1]),
        key=lambda p: (p["type"] == "too_long", len(p["loc"]), not p["type"].endswith("_type")),
    )
    kind, steps, context = problem["type"], problem["loc"], problem.get("ctx", {})
    param = name or (str(steps[0])[:60] if steps else None)
    inner = context.get("error")
    if isinstance(inner, RequestError) and not isinstance(inner, FieldError):  # from a nested dataclass
        return RequestError(str(inner), inner.param if name else param)
    where, schemas, is_key = name, [root], steps[-1:] == ("[key]",)
    # Steps that the value lacks are the names of a union's members.
    for step in steps[: -2 if is_key else -1 if kind == "missing" else None]:
        is_entry = isinstance(value, list | tuple) and isinstance(step, int)
        if is_entry or (isinstance(value, Mapping) and step in value):
            where, value = where + (f"[{step}]" if isinstance(step, int) else f".{step[:60]}"), value[step]
            outer = [form for schema in schemas for form in forms(schema, root)]
            others = "items" if is_entry else "additionalProperties"
            schemas = [part for s in outer if (part := s.get("properties", {}).get(step, s.get(others)))]
    if kind == "missing":
        fault = f".{steps[-1]} is required."
    elif isinstance(inner, FieldError):
        fault, param = f".{inner}", param or inner.field
    elif is_key:
        fault = f": the key {reprlib.repr(problem['input'])} is not supported. {problem['msg']}."
    elif kind == "string_unicode":
        fault = checks.wording("", checks.UNICODE, value)
    elif limit := context.get("max_length"):
        fault = f" exceeds the limit of {limit:,} {'characters' if isinstance(value, str) else 'entries'}."
    elif limit := context.get("min_length"):
        fault = f" must have a length of at least {limit}, not {len(value)}."
    elif len(schemas) == 1 and kind.endswith(_SAID_BY_SCHEMA):
        expected = dict.fromkeys(map(_in_words, forms(schemas[0], root)))
        fault = checks.wording("", " or ".join(expected), value)
    else:
        fault = f": {problem['msg']}."
    message = where + fault if name or steps or inner else f"The body{fault}"
    return RequestError(message.removeprefix("."), param)


def _in_words(schema: Schema) -> str:
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return ("one of " if choices[1:] else "") + ", ".join(map(repr, choices))
    kind, low = schema["type"], schema.get("minimum", schema.get("exclusiveMinimum"))
    return _NOUNS.get(kind) or checks.numbers(kind, low, schema.get("maximum"), above="minimum" not in schema)
