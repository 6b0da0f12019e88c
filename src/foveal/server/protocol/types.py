"""The types of bodies' fields. Some are checked by the engine, and have a schema here to describe them."""

from collections.abc import Iterable
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema

from foveal.media.image import DEFAULT_MAX_TOKENS
from foveal.options.base import NonNegative as NonNegative
from foveal.options.base import Positive as Positive
from foveal.options.sampling import LogprobCount as LogprobCount
from foveal.options.sampling import Seed as Seed
from foveal.options.structured_outputs import StructuredOutputsParams
from foveal.prompt.conversation import DETAILS, MODALITY_OF, ROLES, TEXT_FIELDS
from foveal.prompt.files import PDF_CONTENTS
from foveal.prompt.frames import FRAME_OPTIONS
from foveal.prompt.inputs import MAX_SALT_CHARACTERS
from foveal.prompt.items import BACKGROUND
from foveal.server.protocol.wire import Json

MAX_PROMPTS = 1024  # in one request
_Entry = TypeVar("_Entry")

Listed = Annotated[list[_Entry], Field(fail_fast=True)]
"""A plain list would collect a complaint about each of a million entries."""
Batch = Annotated[list[_Entry], Field(fail_fast=True, max_length=MAX_PROMPTS)]
"""An entry for each prompt."""

NULL: Json = {"type": "null"}
_TEXT: Json = {"type": "string"}
_OBJECT: Json = {"type": "object"}


def exactly(kind: type) -> BeforeValidator:
    """A `Literal` takes 1 and true for each other, even in strict mode."""
    adapter: TypeAdapter[object] = TypeAdapter(kind)
    return BeforeValidator(lambda value: adapter.validate_python(value, strict=True))


def either(*schemas: Json) -> Json:
    return {"anyOf": [member for schema in schemas for member in schema.get("anyOf", [schema])]}


def _one_of(words: Iterable[str]) -> Json:
    return {"type": "string", "enum": list(words)}


def _list(entry: Json, **keywords: int) -> Json:
    return {"type": "array", "items": entry, **keywords}


def _object(required: Json, optional: Json, others: Json | bool = True, description: str = "") -> Json:
    return {
        "type": "object",
        "properties": {**required, **{name: s and either(s, NULL) for name, s in optional.items()}},
        "required": list(required),
        "additionalProperties": others,
        **({"description": description} if description else {}),
    }


_SOURCE = {**_TEXT, "description": "A data:, http:, https: or file: URL, a path, or bare base64."}
_WITH_OPTIONS = "Other fields are the model's media options, for this item alone."
_LOCATED = either(_SOURCE, _object({"url": _SOURCE}, {"detail": _one_of(DETAILS)}, True, _WITH_OPTIONS))
_MEDIA_PART = _object(
    {},
    {
        "type": _one_of(MODALITY_OF),
        "image_url": _LOCATED,
        "video_url": _LOCATED,
        "image_embeds": either(_TEXT, _OBJECT),
        "detail": _one_of(DETAILS),
    },
    description=f"The source is in the field that the type names, or in url. {_WITH_OPTIONS}",
)
_FILE = {
    "file_data": {**_TEXT, "description": "The file as a data: URL or as bare base64."},
    "file_url": {**_TEXT, "description": "In place of file_data: an http:, https: or file: URL."},
    "filename": {**_TEXT, "description": "It names the file in errors. The model does not see it."},
    "detail": _one_of(DETAILS),
}
_AS_PAGES = f"A PDF, a TIFF or an image. Each page becomes an image. {_WITH_OPTIONS}"
_FILE_PART = _object({"type": _one_of(["file"])}, {"file": _object({}, _FILE)}, True, _AS_PAGES)
_TEXT_PARTS = [_object({field: _TEXT}, {"type": _one_of([kind])}) for kind, field in TEXT_FIELDS.items()]
_PART = either(_TEXT, *_TEXT_PARTS, _MEDIA_PART, _FILE_PART)
_CALL = _object({"function": _object({"name": _TEXT}, {"arguments": {}})}, {})
_MESSAGE = _object(
    {"role": _one_of(ROLES)},
    {"content": either(_TEXT, _list(_PART)), "tool_calls": _list(_CALL)},
    description="Other fields, such as name and tool_call_id, go to the chat template.",
)


def _input_part(kind: str) -> Json:
    own = {f"{kind}_url": _LOCATED, "detail": _one_of(DETAILS)}
    return _object({"type": _one_of([f"input_{kind}"])}, own, True, _WITH_OPTIONS)


_INPUT_TEXT = _object({"type": _one_of(TEXT_FIELDS)}, dict.fromkeys(TEXT_FIELDS.values(), _TEXT))
_INPUT_FILE = _object({"type": _one_of(["input_file"])}, _FILE, True, _AS_PAGES)
_INPUT_CONTENT = either(
    _TEXT, _list(either(_INPUT_TEXT, _input_part("image"), _input_part("video"), _INPUT_FILE))
)
_OF_A_CALL = {"call_id": {}, "namespace": _TEXT}
_INPUT_ITEM = either(
    _object({"role": _one_of(ROLES), "content": _INPUT_CONTENT}, {"type": _one_of(["message"])}),
    _object({"type": _one_of(["function_call"]), "name": _TEXT, "arguments": _TEXT}, _OF_A_CALL),
    _object({"type": _one_of(["custom_tool_call"]), "name": _TEXT, "input": _TEXT}, _OF_A_CALL),
    _object(
        {"type": _one_of(["function_call_output", "custom_tool_call_output"]), "output": _INPUT_CONTENT},
        {"call_id": {}},
    ),
    _object({"type": _one_of(["reasoning"])}, {}),
)

_PAGES = {**_TEXT, "description": "As in 1-3,7,9-."}
_READING = {
    "image": _object({}, {BACKGROUND: {}, DEFAULT_MAX_TOKENS: {"type": "integer", "minimum": 1}}, False),
    "video": _object({}, {name: {} for name in (BACKGROUND, *sorted(FRAME_OPTIONS))}, False),
    "pdf": _object({}, {"pages": _PAGES, "password": _TEXT, "content": _one_of(PDF_CONTENTS)}, False),
}

Messages = Annotated[Listed[Json], WithJsonSchema(_list(_MESSAGE, minItems=1))]
Parts = Annotated[Listed[str | Json], WithJsonSchema(_list(_PART, minItems=1))]
InputItems = Annotated[Listed[Json], WithJsonSchema(_list(_INPUT_ITEM))]
Structure = Annotated[Json, StructuredOutputsParams._schema()]
Reading = Annotated[Json, WithJsonSchema(_object({}, _READING, False))]
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]
Priority = Annotated[int, Field(ge=1 - 2**63, le=2**63 - 1)]
TokenIds = Listed[NonNegative]
