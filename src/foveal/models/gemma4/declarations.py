"""Gemma 4's template shows only a few keywords of a schema, so the others go into its descriptions."""

from foveal.parsers.schemas import DEFINITIONS, Json, Schema
from foveal.parsers.tool_calls import quoted

_SHOWN_BY_TYPE = {"object": ("properties", "required"), "array": ("items",), "string": ("enum",)}
_OF_ANY_TYPE = ("type", "description", "nullable", "title", "$schema", "additionalProperties", *DEFINITIONS)


def declaration(function: Json) -> Json:
    """Raises ValueError or RecursionError if its schema cannot be read."""
    if not (root := function.get("parameters")):
        return function
    flattener = _Flattener(Schema(root))
    shown = flattener.flat({"type": "object", **root})
    notes = [function.get("description"), shown.get("description")]
    if flattener.has_references:
        notes.append(quoted({key: root[key] for key in DEFINITIONS if key in root}))
    return {**function, "description": "\n".join(dict.fromkeys(filter(None, notes))), "parameters": shown}


class _Flattener:
    """Only the first reference to a definition is replaced by it, so that the result stays as small."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._inlined = schema, {"#"}
        self.has_references = False

    def flat(self, node: object) -> Json:
        own = self._opened(_without_null(self._opened(node)))
        if "type" not in own and "properties" in own:
            own["type"] = "object"
        kind = own.get("type")
        known = (*_OF_ANY_TYPE, *_SHOWN_BY_TYPE.get(str(kind), ()))
        hidden = {key: value for key, value in own.items() if key not in known}
        if isinstance(extra := own.get("additionalProperties"), dict):
            hidden["additionalProperties"] = extra
        if hidden:
            self.has_references |= '"$ref"' in (note := quoted(hidden))
            own = {key: value for key, value in own.items() if key not in hidden}
            own["description"] = f"{own.get('description', '')} {note}".lstrip()
        if kind == "object":  # Without properties, the template would list the other keywords as such.
            own["properties"] = {name: self.flat(inner) for name, inner, _ in self._schema.properties(own)}
        elif kind == "array" and isinstance(own.get("items"), dict):
            own["items"] = self.flat(own["items"])
        return own

    def _opened(self, node: object) -> Json:
        own = dict(node) if isinstance(node, dict) else {}
        if isinstance(path := own.get("$ref"), str) and path not in self._inlined:
            self._inlined.add(path)
            del own["$ref"]
            return self._schema.at(path) | own
        return own


def _without_null(node: Json) -> Json:
    """In the template's own form for an optional value."""
    match node:
        case {"anyOf": [dict(other), {"type": "null"}] | [{"type": "null"}, dict(other)], **rest}:
            return {**other, **rest, "nullable": True}
        case {"type": [str(kind), "null"] | ["null", str(kind)]}:
            return {**node, "type": kind, "nullable": True}
    return node
