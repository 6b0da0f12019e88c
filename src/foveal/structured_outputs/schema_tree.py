"""Walks the subschemas of a JSON schema. Malformed parts are passed over, for the compiler to refuse."""

from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

COMBINATORS = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = (*COMBINATORS, "prefixItems", "items", "additionalItems", "additionalProperties")


def named(node: Schema, keyword: str) -> dict[str, Any]:
    return value if isinstance(value := node.get(keyword), dict) else {}


def listed(node: Schema, keyword: str) -> list[Any]:
    """One subschema counts as a list of one."""
    value = node.get(keyword)
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else []


def subschemas(node: Any, path: str = "") -> Iterator[tuple[str, Schema]]:
    """Each before those inside it, with the names of the definition and the properties that lead to it."""
    if not isinstance(node, dict):
        return
    yield path, node
    for keyword in _BY_NAME:
        for name, inner in named(node, keyword).items():
            yield from subschemas(inner, f"{path}.{name}"[-80:] if path else name[:80])
    for keyword in _LISTED:
        for inner in listed(node, keyword):
            yield from subschemas(inner, path)


def shallow(node: Schema) -> Schema:
    """With its own keywords only: any value is allowed where a subschema or a reference stood."""
    own = {key: value for key, value in node.items() if key not in ("$ref", *_LISTED)}
    return own | {
        keyword: dict.fromkeys(named(node, keyword), True) for keyword in _BY_NAME if keyword in own
    }


def referred(root: Schema, node: Schema) -> list[Schema]:
    """What its `$ref` points to, if that is a subschema of this document."""
    if not (isinstance(reference := node.get("$ref"), str) and reference.partition("/")[0] == "#"):
        return []
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): entry for index, entry in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return [target] if isinstance(target, dict) else []
