"""Reads the schema of a function's arguments, for the syntaxes whose arguments are not JSON."""

from collections.abc import Collection
from typing import Any, TypeAlias

from foveal.structured_outputs.compiler import json_rule
from foveal.utils.notices import notice_for_client

Json: TypeAlias = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
DEFINITIONS = ("$defs", "definitions")
_DESCRIPTIVE = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "nullable",
}
_MOST_REFERENCES = 32  # in a row
_MOST_ALTERNATIVES = 4096  # References let a short schema spell billions.


class Schema:
    def __init__(self, root: Json | None, *, strict: bool = False) -> None:
        self.root, self._strict = root or {}, strict

    def resolved(self, node: object) -> Json:
        for _ in range(_MOST_REFERENCES):
            match node:
                case True:
                    return {}
                case dict({"$ref": str(path)}) if path.startswith("#"):
                    node = self.at(path) | {key: value for key, value in node.items() if key != "$ref"}
                case {"allOf": [dict(only)], **rest}:
                    node = {**only, **rest}
                case dict():
                    return node
                case _:
                    raise ValueError(f"{node!a:.100} is not a schema that allows a value")
        raise ValueError("its references go round in a circle")

    def at(self, path: str) -> Json:
        node: object = self.root
        for key in path.split("/")[1:]:
            node = node.get(key) if isinstance(node, dict) else None
        if not isinstance(node, dict):
            raise ValueError(f"$ref {path!a:.100} leads to no schema")
        return node

    def branches(self, node: object) -> list[Json]:
        """Its alternatives, of which each has one `type` or an `enum`."""
        found: list[Json] = []
        waiting = [self.resolved(node)]
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                return found
            own = waiting.pop()
            if keyword := next((key for key in ("anyOf", "oneOf") if isinstance(own.get(key), list)), None):
                rest = {key: value for key, value in own.items() if key != keyword}
                waiting += [{**rest, **self.resolved(option)} for option in reversed(own[keyword])]
            else:
                found += self._by_type(own)
            if len(waiting) > _MOST_ALTERNATIVES:
                break
        raise ValueError(f"a value has more than {_MOST_ALTERNATIVES} alternatives")

    def _by_type(self, own: Json) -> list[Json]:
        if "const" in own or isinstance(own.get("enum"), list):
            return [{"enum": [own["const"]] if "const" in own else own["enum"]}]
        types = own.get("type", ["object"] if "properties" in own else list(TYPES))
        types = types if isinstance(types, list) else [types]
        if unknown := [name for name in types if name not in TYPES]:
            raise ValueError(f"{unknown[0]!a:.100} is not a type")
        return [{**own, "type": name} for name in (*types, *["null"] * (own.get("nullable") is True))]

    def properties(self, node: Json) -> list[tuple[str, object, bool]]:
        """Each one's name and schema, and whether it is required."""
        described, required = node.get("properties", {}), node.get("required", [])
        if not (
            isinstance(described, dict)
            and isinstance(required, list)
            and all(isinstance(n, str) for n in required)
        ):
            raise ValueError("properties must be an object, and required a list of names")
        return [
            (name, described.get(name, True), name in required)
            for name in dict.fromkeys([*described, *required])
        ]

    def count(self, node: Json, what: str) -> str:
        """As a regular expression writes it. `what` is "Length" or "Items"."""
        least, most = node.get(f"min{what}", 0), node.get(f"max{what}", "")
        if not (type(least) is int and least >= 0 and (most == "" or (type(most) is int and most >= least))):
            raise ValueError(f"min{what} and max{what} must be counts, in that order")
        return f"{{{least},{most}}}"

    def check_enforced(self, node: Json, enforced: Collection[str]) -> None:
        ignored = {"type", *enforced, *_DESCRIPTIVE, *DEFINITIONS}
        for keyword in sorted(key for key in node.keys() - ignored if not key.startswith(("$", "x-"))):
            if self._strict:
                raise ValueError(
                    f"{keyword:.100} cannot be enforced in this model's calls. "
                    "Remove it, or set strict to false."
                )
            notice_for_client(f"In this model's tool calls, {keyword!a:.100} is not enforced.")

    def json_rule(self, name: str, node: Json) -> str:
        """For a value that is written as JSON."""
        definitions: dict[str, Any] = {key: self.root[key] for key in DEFINITIONS if key in self.root}
        return json_rule(name, {**node, **definitions}, strict=self._strict)
