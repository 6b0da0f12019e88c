"""What request bodies share. Types are checked here, and ranges by the engine."""

import json
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from foveal.errors import RequestError
from foveal.sampling_params import SamplingParams
from foveal.server.wire import Json, Refusal

_MAX_VALUES = 2**21  # parsed, a value can take thirty times its spelling
_Fields = TypeVar("_Fields", bound="Fields")


class Fields(BaseModel):
    """Unknown fields are refused, nothing is converted, and null stands for a field's default."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class Body(Fields):
    prompt_fields: ClassVar[tuple[str, ...]] = ()
    """An error that belongs to no other field is laid at the first of these that was sent."""
    spellings: ClassVar[tuple[tuple[str, str], ...]] = ()
    """A name of the engine's, and a field that may have set it."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        return validated(cls, json_object(data))

    def field_behind(self, error: RequestError) -> str | None:
        """The field of this body that an error of the engine's is about."""
        name, sent = name_in(error), self.model_fields_set
        respelt = [field for ours, field in self.spellings if ours == name]
        holders = [field for field in ("mm_processor_kwargs", "media_io_kwargs") if _has(self, field, name)]
        candidates = (*respelt, name, *holders, *self.prompt_fields)
        return next((field for field in candidates if field in sent), next(iter(self.prompt_fields), None))


class SamplingFields(Fields):
    """Those that are not sent come from the model's generation config."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: Json | None = None
    repetition_detection: Json | None = None

    def sampling(self, defaults: SamplingParams, **own: Any) -> SamplingParams:
        sent = self.model_fields_set & SamplingFields.model_fields.keys()
        return replace(defaults, **{name: getattr(self, name) for name in sent} | own)


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding against traffic analysis, which changes no result


class MediaFields(Fields):
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None
    drop_oldest_media: bool = False


class TemplateFields(Fields):
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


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


def name_in(error: RequestError) -> str:
    return (error.param or "").removeprefix("each of ").split(".")[0]


def json_object(data: bytes | bytearray, what: str = "The body") -> Json:
    if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise Refusal(413, f"{what} has more than {_MAX_VALUES:,} JSON values.")
    try:
        given = json.loads(data, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError(f"{what} must be a JSON object.")
    return given


def validated(kind: type[_Fields], given: Json) -> _Fields:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the form that was meant.
        problems = error.errors(include_url=False, include_input=False)
        first = problems[0]["loc"][:1]
        problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    steps = _steps_within(given, problem["loc"], problem["type"] == "missing")
    where = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in steps).removeprefix(".")
    complaint = " is not supported" if problem["type"] == "extra_forbidden" else f": {problem['msg']}"
    raise RequestError(f"{where or 'The body'}{complaint}.", str(steps[0])[:60] if steps else None)


def _steps_within(value: Any, location: tuple[int | str, ...], is_missing: bool) -> list[int | str]:
    """Leaves out the names of union members, which pydantic mixes in."""
    steps = []
    for step in location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            steps.append(step)
            value = value[step]  # type: ignore[index]
        elif is_missing and step is location[-1]:
            steps.append(step)
    return steps


def _has(body: Body, field: str, option: str) -> bool:
    options = getattr(body, field, None) or {}
    return option in options or any(isinstance(inner, dict) and option in inner for inner in options.values())


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
