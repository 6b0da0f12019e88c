"""What request bodies share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from foveal.errors import RequestError
from foveal.options.base import refusal
from foveal.options.sampling import SamplingParams
from foveal.options.unknown_fields import Unsupported, known_fields
from foveal.prompt.inputs import PromptOptions
from foveal.prompt.truncation import Truncation
from foveal.server.protocol import types
from foveal.server.protocol.json_body import check_writable, json_object
from foveal.server.protocol.numbers import as_described
from foveal.server.protocol.unsupported import OF_A_CONVERSATION, OF_ANY_PROMPT, OF_SAMPLING
from foveal.server.protocol.wire import Json

_Fields = TypeVar("_Fields", bound="Fields")
_GUIDED = {f"guided_{form}": form for form in ("json", "regex", "choice", "grammar")}  # vLLM's older names
_COMMON_SPELLINGS = (("extra_args", "vllm_xargs"), *(("structured_outputs", name) for name in _GUIDED))
_NEAREST_EFFORT = {"minimal": "low", "high": "xhigh", "max": "xhigh"}
_MAY_BE_NUMBERS = ("int_type", "float_type", "literal_error", "value_error")  # of pydantic's complaints


class Fields(BaseModel):
    """Null stands for a field's default."""

    model_config = ConfigDict(strict=True, protected_namespaces=())
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    """Undeclared fields that could change the answer. Those of the base classes count too."""

    @model_validator(mode="before")
    @classmethod
    def _with_known_fields(cls, given: Any) -> Any:
        return known_fields(given, *_names_of(cls)) if isinstance(given, dict) else given

    def changed(self) -> set[str]:
        """The fields that were sent with another value than their default."""
        defaults = {
            name: f.get_default(call_default_factory=True) for name, f in type(self).model_fields.items()
        }
        return {name for name in self.model_fields_set if getattr(self, name) != defaults[name]}


class Body(Fields):
    prompt_fields: ClassVar[tuple[str, ...]] = ()
    """An error that belongs to no other field is laid at the first of these that was sent."""
    spellings: ClassVar[tuple[tuple[str, str], ...]] = ()
    """A name of the engine's, and a field that may have set it."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes, charge: Callable[[int], None]) -> Self:
        return validated(cls, json_object(data, charge=charge))

    def field_behind(self, error: RequestError) -> str | None:
        """The field of this body that an error of the engine's is about."""
        name, sent = name_in(error), self.model_fields_set
        respelt = [field for ours, field in (*_COMMON_SPELLINGS, *self.spellings) if ours == name]
        holders = [field for field in ("mm_processor_kwargs", "media_io_kwargs") if _has(self, field, name)]
        candidates = (*respelt, name, *holders, *self.prompt_fields)
        return next((field for field in candidates if field in sent), next(iter(self.prompt_fields), None))


def _with_sampling_options(cls: type[_Fields]) -> type[_Fields]:
    added: dict[str, Any] = {
        name: (cls.__annotations__.get(name, option.annotation) | None, Field(None, description=option.help))
        for name, option in SamplingParams._options.items()
        if name not in ("max_tokens", "logprobs", "prompt_logprobs")  # each API has its own form of these
    }
    return create_model(cls.__name__, __base__=cls, __module__=__name__, __doc__=cls.__doc__, **added)


@_with_sampling_options
class SamplingFields(Fields):
    """Those that are not sent come from the model's generation config."""

    unsupported = OF_SAMPLING

    structured_outputs: types.Structure | None = None  # a dict, as routes merge their own fields into it
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: types.Listed[str] | None = None
    guided_grammar: str | None = None
    vllm_xargs: Json | None = None
    if TYPE_CHECKING:  # those that routes read by name
        n: int | None = None
        seed: int | None = None
        extra_args: Json | None = None

    def structure(self) -> Json | None:
        guided = {
            form: getattr(self, name) for name, form in _GUIDED.items() if name in self.model_fields_set
        }
        if guided and (self.structured_outputs or {}).keys() & guided:
            raise RequestError("A guided_ field repeats one of structured_outputs.", "structured_outputs")
        return {**(self.structured_outputs or {}), **guided} if guided else self.structured_outputs

    def sampling(self, defaults: SamplingParams, **own: Any) -> SamplingParams:
        if self.vllm_xargs is not None:
            if self.extra_args not in (None, self.vllm_xargs):
                raise RequestError("vllm_xargs and extra_args are one option, and differ.", "vllm_xargs")
            own["extra_args"] = self.vllm_xargs
        sent = self.model_fields_set & SamplingFields.model_fields.keys() & SamplingParams._options.keys()
        return replace(defaults, **{name: getattr(self, name) for name in sent} | own)


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding against traffic analysis, which changes no result


class PromptFields(Fields):
    unsupported = OF_ANY_PROMPT
    truncated_side: ClassVar[Literal["left", "right"]] = "left"  # by default; an answer follows from the end

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[Literal[-1], types.exactly(int)] | types.Positive | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: types.Salt | None = None
    priority: types.Priority = 0

    def prompt_options(self) -> PromptOptions:
        tokens, side = self.truncate_prompt_tokens, self.truncation_side or self.truncated_side
        return PromptOptions(
            cache_salt=self.cache_salt,
            add_special_tokens=self.add_special_tokens,
            truncation=None if tokens is None else Truncation(tokens, side),
        )


class MediaFields(PromptFields):
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: types.Reading | None = None
    drop_oldest_media: bool = False

    def prompt_options(self) -> PromptOptions:
        return replace(
            super().prompt_options(),
            mm_processor_kwargs=self.mm_processor_kwargs,
            media_io_kwargs=self.media_io_kwargs,
            drop_oldest_media=self.drop_oldest_media,
        )


class Reasoning(Fields):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: types.NonNegative | None = None  # OpenRouter's budget


class TemplateFields(Fields):
    unsupported = OF_A_CONVERSATION

    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    enable_thinking: bool | None = None
    documents: types.Listed[Json] | None = None

    def template_variables(self, template: str) -> Json:
        effort = self.reasoning_effort or self.reasoning.effort
        thinks = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        if effort and thinks is None and "enable_thinking" in template:  # as in vLLM
            thinks = effort != "none"
        if effort and _names(template, "xhigh"):  # it refuses the levels that it does not name
            effort = effort if _names(template, effort) else _NEAREST_EFFORT.get(effort, effort)
        own = {"reasoning_effort": effort, "enable_thinking": thinks, "documents": self.documents}
        sent = {name: value for name, value in own.items() if value is not None}
        return sent | (self.chat_template_kwargs or {})

    def thought_limit(self) -> Json:
        """As an option of `SamplingParams`, if this route's own field for it was sent."""
        return (
            {} if self.reasoning.max_tokens is None else {"thinking_token_budget": self.reasoning.max_tokens}
        )


class BookkeepingFields(Fields):
    """For a provider's records and routing. They cannot change a result."""

    user: str | None = None
    metadata: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None


def _names(template: str, value: str) -> bool:
    return f"'{value}'" in template or f'"{value}"' in template


def name_in(error: RequestError) -> str:
    return (error.param or "").split(".")[0]


def validated(kind: type[_Fields], given: Json) -> _Fields:
    try:
        try:
            fields = kind.model_validate(given)
        except ValidationError as error:  # numbers are rarely spelt otherwise, and there may be millions
            names = {p["loc"][0] for p in error.errors() if p["loc"] and p["type"] in _MAY_BE_NUMBERS}
            suspects = {name: value for name, value in given.items() if name in names}
            given = given | as_described(suspects, [_schema_of(kind)], _schema_of(kind))
            fields = kind.model_validate(given)
    except ValidationError as error:
        raise refusal(error, "", given, _schema_of(kind)) from None
    for name in fields.model_fields_set:
        check_writable(name, given[name])
    return fields


@cache
def _names_of(kind: type[Fields]) -> tuple[frozenset[str], dict[str, Unsupported]]:
    tables = [vars(base).get("unsupported", {}) for base in reversed(kind.__mro__)]
    known = frozenset(field.alias or name for name, field in kind.model_fields.items())
    return known, {name: entry for table in tables for name, entry in table.items()}


@cache
def _schema_of(kind: type[Fields]) -> Json:
    return kind.model_json_schema()


def _has(body: Body, field: str, option: str) -> bool:
    options = getattr(body, field, None) or {}
    return option in options or any(isinstance(inner, dict) and option in inner for inner in options.values())
