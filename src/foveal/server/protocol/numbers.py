"""Reads numbers as other programs write them: 16.0 or 1e3 for an integer, and any number in quotes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from foveal.options.base import Schema, forms

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,29})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")


def as_described(value: Any, schemas: Sequence[Schema], root: Schema) -> Any:
    """Only where a schema asks for a number, so that text and a tool's schema stay as they were sent."""
    if not schemas:
        return value
    allowed = [form for schema in schemas for form in forms(schema, root)]
    if isinstance(value, dict):
        return {
            key: as_described(inner, _inside(allowed, key, "additionalProperties"), root)
            for key, inner in value.items()
        }
    if isinstance(value, list):
        items = [form for schema in _inside(allowed, None, "items") for form in forms(schema, root)]
        kinds = {form.get("type") for form in items}
        return [
            as_described(v, items, root) if isinstance(v, dict | list) else _read(v, kinds) for v in value
        ]
    return _read(value, {form.get("type") for form in allowed})


def _inside(allowed: Sequence[Schema], key: str | None, others: str) -> list[Schema]:
    found = (form.get("properties", {}).get(key, form.get(others)) for form in allowed)
    return [schema for schema in found if isinstance(schema, dict)]


def _read(value: object, kinds: set[Any]) -> object:
    takes_only_numbers = "string" not in kinds and not kinds.isdisjoint(("integer", "number"))
    if isinstance(value, str) and takes_only_numbers and _NUMBER.fullmatch(value):
        value = json.loads(value)
    return int(value) if "integer" in kinds and isinstance(value, float) and value.is_integer() else value
