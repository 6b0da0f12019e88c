"""Completes the OpenAPI document with what FastAPI cannot see: bodies, errors and the key."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from foveal.server.auth import needs_key
from foveal.server.exchange import BODIES
from foveal.server.protocol.types import NULL, either
from foveal.server.protocol.wire import Json

_SCHEMAS = "#/components/schemas/"
_ERROR_FIELDS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": {"type": ["string", "null"], "description": "The top-level field at fault."},
    "code": {"type": "integer", "description": "The status."},
}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _ERROR_FIELDS, "required": list(_ERROR_FIELDS)}},
    "required": ["error"],
}
_FAILURES = {"4XX": "The request is refused.", "5XX": "The engine failed, or cannot serve now."}


class _NullMeansUnsent(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().model_schema(schema)
        for name, field in described["properties"].items():
            if name not in described.get("required", ()) and NULL not in field.get("anyOf", ()):
                default = {"default": field.pop("default")} if "default" in field else {}
                described["properties"][name] = {**either(field, NULL), **default}
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def document_of(app: FastAPI, prefix: str | None, *, has_keys: bool) -> Json:
    _, bodies = models_json_schema(
        [(body, "validation") for body in BODIES],
        ref_template=_SCHEMAS + "{model}",
        schema_generator=_NullMeansUnsent,
    )
    document = FastAPI.openapi(app)
    if prefix:
        document["servers"] = [{"url": prefix}]
    document["components"] = {"schemas": {**bodies["$defs"], "Error": _ERROR}}
    if has_keys:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    error: Json = {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}}
    failures = {status: {"description": text, "content": error} for status, text in _FAILURES.items()}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"] = {"200": operation["responses"]["200"], **failures}
            if has_keys and needs_key(path):
                operation["security"] = [{"key": []}]
    return document
