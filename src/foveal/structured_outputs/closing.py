"""Keeps an answer to the keys that its schema lists. Given any other, a model may repeat one without end."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from foveal.structured_outputs.schema_tree import COMBINATORS, Schema, listed, named, referred, subschemas

_ABOUT_OTHER_KEYS = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("if", "dependencies", "dependentRequired", "dependentSchemas"),
)
_ABOUT_CONTENTS = ("properties", "patternProperties", "required", "items", "prefixItems", *_ABOUT_OTHER_KEYS)


def closings(root: Schema) -> list[tuple[Schema, list[str]]]:
    """Each subschema that may be closed, with the keys to allow.

    Where several describe one object, as in `allOf`, closing each would ban the others' keys. So they stay
    open, and the one that joins them is closed on the keys of all.
    """
    nodes = [node for _, node in subschemas(root)]
    members: dict[int, list[Schema]] = {}
    stay_open: set[int] = set()
    for node in filter(_joins_several, nodes):
        group = _reached([node], partial(_about_the_same_value, root))
        stay_open.update(map(id, _reached(_described_twice(group), partial(_inside, root))))
        if len(listing := [each for each in group if named(each, "properties")]) > 1 or (
            listing and _keys(group) != _keys(listing)
        ):
            members[id(node)] = group
            stay_open.update(map(id, group[1:]))
    groups = [members.get(id(node), [node]) for node in nodes if id(node) not in stay_open]
    return [(group[0], keys) for group in groups if (keys := _keys(group))]


def close(node: Schema, keys: Iterable[str]) -> None:
    """A key that matches one of its `patternProperties` stays allowed."""
    own = named(node, "properties")
    if any(keyword in node for keyword in ("$ref", *COMBINATORS)) and own.keys() != set(keys):
        forbid_other_keys(node, keys)
    elif node.get("additionalProperties") is not False:  # If it is closed already, it gains no key.
        node["properties"] = own | {key: True for key in keys if key not in own}
        node["additionalProperties"] = False


def forbid_other_keys(node: Schema, keys: Iterable[str]) -> None:
    """In a schema of its own, which changes neither the order of the keys nor what they must hold."""
    only_these = {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
    if isinstance(node.setdefault("allOf", []), list):
        node["allOf"] = [*node.pop("allOf"), only_these]  # last, as keywords are read in their order


def keys_of(node: Schema) -> list[str]:
    required = (key for key in listed(node, "required") if isinstance(key, str))
    return list(dict.fromkeys([*named(node, "properties"), *required]))


def _keys(group: Sequence[Schema]) -> list[str]:
    """None if the group lists no properties, or asks for other keys too."""
    keys = list(dict.fromkeys(key for node in group for key in keys_of(node)))
    for node in group:
        fewest = node.get("minProperties")
        if (
            any(node.get(keyword, False) is not False for keyword in _ABOUT_OTHER_KEYS)
            or (isinstance(fewest, int | float) and fewest > len(keys))
            or (len(group) > 1 and named(node, "patternProperties"))
        ):
            return []
    return (
        keys if any(named(node, "properties") or named(node, "patternProperties") for node in group) else []
    )


def _joins_several(node: Schema) -> bool:
    has_own = any(keyword in node for keyword in _ABOUT_CONTENTS)
    return has_own + len(listed(node, "allOf")) + sum(key in node for key in ("$ref", "anyOf", "oneOf")) > 1


def _described_twice(group: Sequence[Schema]) -> list[Any]:
    """The subschemas of properties and items that more than one of the group has."""
    found = defaultdict[str | None, list[Any]](list)
    for node in group:
        for key, inner in named(node, "properties").items():
            found[key].append(inner)
        found[None] += listed(node, "items")
    return [inner for several in found.values() if len(several) > 1 for inner in several]


def _about_the_same_value(root: Schema, node: Schema) -> list[Any]:
    return [*referred(root, node), *(inner for keyword in COMBINATORS for inner in listed(node, keyword))]


def _inside(root: Schema, node: Schema) -> list[Any]:
    return [*_about_the_same_value(root, node), *named(node, "properties").values(), *listed(node, "items")]


def _reached(starts: Iterable[Any], following: Callable[[Schema], list[Any]]) -> list[Schema]:
    found: dict[int, Schema] = {}
    pending = list(starts)
    for node in pending:
        if isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            pending += following(node)
    return list(found.values())
