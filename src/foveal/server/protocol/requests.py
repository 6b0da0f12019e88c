"""What request bodies share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from foveal.errors import RequestError
from foveal.options import refusal
from foveal.prompt.inputs import PromptOptions
from foveal.sampling_params import SamplingParams
from foveal.server.protocol import types
from foveal.server.protocol.json_body import check_writable, json_object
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

    structured_outputs: types.Structure | None = None  # a dict, as routes merge their own fields into it
    if TYPE_CHECKING:  # those that routes read by name
        n: int | None = None
        seed: int | None = None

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

    def prompt_options(self, cache_salt: str | None = None) -> PromptOptions:
        return PromptOptions(
            self.mm_processor_kwargs, self.drop_oldest_media, self.media_io_kwargs, cache_salt
        )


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
    return (error.param or "").split(".")[0]


def validated(kind: type[_Fields], given: Json) -> _Fields:
    try:
        fields = kind.model_validate(given)
    except ValidationError as error:
        raise refusal(error, "", given, _schema_of(kind)) from None
    for name in fields.model_fields_set:
        check_writable(name, given[name])
    return fields


@cache
def _schema_of(kind: type[Fields]) -> Json:
    return kind.model_json_schema()


def _has(body: Body, field: str, option: str) -> bool:
    options = getattr(body, field, None) or {}
    return option in options or any(isinstance(inner, dict) and option in inner for inner in options.values())
