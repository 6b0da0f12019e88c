"""What request bodies share. Types are checked here, and ranges by the engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from foveal.errors import RequestError
from foveal.sampling_params import MAX_SAMPLES, SamplingParams
from foveal.server.protocol import types
from foveal.server.protocol.json_body import check_writable, json_object
from foveal.server.protocol.types import stated
from foveal.server.protocol.wire import Json

_Fields = TypeVar("_Fields", bound="Fields")


class Fields(BaseModel):
    """Unknown fields are refused, nothing is converted, and null stands for a field's default."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        sent = {name: value for name, value in given.items() if value is not None}
        # Only the first unknown field is reported, and each other would cost a complaint.
        unknown = next((name for name in sent if name not in known), None)
        return {name: value for name, value in sent.items() if name in known or name == unknown}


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
        respelt = [field for ours, field in self.spellings if ours == name]
        holders = [field for field in ("mm_processor_kwargs", "media_io_kwargs") if _has(self, field, name)]
        candidates = (*respelt, name, *holders, *self.prompt_fields)
        return next((field for field in candidates if field in sent), next(iter(self.prompt_fields), None))


class SamplingFields(Fields):
    """Those that are not sent come from the model's generation config."""

    n: Annotated[int, stated(minimum=1, maximum=MAX_SAMPLES)] | None = None
    temperature: Annotated[float, stated(minimum=0)] | None = None
    top_p: Annotated[float, stated(exclusiveMinimum=0, maximum=1)] | None = None
    top_k: Annotated[int, stated(minimum=-1)] | None = None
    min_p: Annotated[float, stated(minimum=0, maximum=1)] | None = None
    seed: types.Seed | None = None
    min_tokens: types.NonNegative | None = None
    presence_penalty: types.Penalty | None = None
    frequency_penalty: types.Penalty | None = None
    repetition_penalty: Annotated[float, stated(minimum=1e-6, maximum=1e6)] | None = None
    stop: types.Stop | types.Stops | None = None
    stop_token_ids: types.TokenIds | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    logit_bias: types.Biases | None = None
    allowed_token_ids: types.TokenIds | None = None
    structured_outputs: types.Structure | None = None
    repetition_detection: types.Loops | None = None

    def sampling(self, defaults: SamplingParams, **own: Any) -> SamplingParams:
        sent = self.model_fields_set & SamplingFields.model_fields.keys()
        return replace(defaults, **{name: getattr(self, name) for name in sent} | own)


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding against traffic analysis, which changes no result


class MediaFields(Fields):
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: types.Reading | None = None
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


def validated(kind: type[_Fields], given: Json) -> _Fields:
    try:
        fields = kind.model_validate(given)
    except ValidationError as error:
        raise _refusal(error, given) from None
    for name in fields.model_fields_set:
        check_writable(name, given[name])
    return fields


def _refusal(error: ValidationError, given: Json) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    # Of a union's complaints, one of length, or else the deepest, is about the form that was meant.
    problem = max(
        (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]),
        key=lambda p: (p["type"] == "too_long", len(p["loc"])),
    )
    steps = _steps_within(given, problem["loc"], problem["type"] == "missing")
    where = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in steps).removeprefix(".")
    complaint = " is not supported" if problem["type"] == "extra_forbidden" else f": {problem['msg']}"
    return RequestError(f"{where or 'The body'}{complaint}.", str(steps[0])[:60] if steps else None)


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
