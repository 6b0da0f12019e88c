"""From a JSON schema as libraries write it to one that llguidance compiles, and whose answers can end."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import llguidance
from llguidance import LLMatcher

from foveal.structured_outputs.closing import close, closings, forbid_other_keys, keys_of
from foveal.structured_outputs.schema_tree import Schema, named, shallow, subschemas

_NEVER_ENFORCED = (
    *(
        "uniqueItems",
        "contains",
        "minContains",
        "maxContains",
        "unevaluatedItems",
        "not",
        "if",
        "then",
        "else",
    ),
    *("propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
_ALWAYS_TRUE = [
    ("uniqueItems", False),
    *(("propertyNames", names) for names in (True, {}, {"type": "string"})),
    *((keyword, True) for keyword in ("unevaluatedItems", "unevaluatedProperties")),
]
_NUMERIC = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!](?:[^()\\\[]|\\.|\[(?:[^\]\\]|\\.)*+\])*+\)")
_MOST_SEARCHED = 2000  # subschemas; to find the one at fault, all are compiled once more


def prepare(schema: Schema, *, strict: bool) -> list[str]:
    """Changes it in place, and gives a notice for each keyword that it takes out. Raises ValueError."""
    complaint = cache(_complaint)  # of a subschema, as JSON
    for _, node in subschemas(schema):
        _respell(node)
    to_close = closings(schema)  # while the keywords that ask for other keys are still there
    left_out = []
    for path, node in subschemas(schema):
        for keyword in list(node):
            if keyword in _NEVER_ENFORCED or ((alone := _alone(node, keyword)) and complaint(alone)):
                left_out.append((keyword, path))
                value = node.pop(keyword)
                # Without its lookarounds a pattern still holds most of a value, such as a decimal's digits.
                if keyword == "pattern":
                    rest = {"pattern": _LOOKAROUND.sub("", value)}
                    node.update({} if complaint(json.dumps({"type": "string", **rest})) else rest)
    nodes = list(subschemas(schema))
    left_out += _relax_one_of(schema, nodes)
    if strict and left_out:
        raise ValueError(f"{_subject(*left_out[0])} cannot be enforced. Remove it, or set strict to false.")
    for node, keys in to_close:
        close(node, keys)
    for _, node in nodes:
        if _has_no_key_left(node):
            forbid_other_keys(node, keys_of(node))
    if len(nodes) <= _MOST_SEARCHED and (cause := _complaint(json.dumps(schema))):
        for path, node in nodes:
            if path and complaint(json.dumps(shallow(node))) == cause:
                raise ValueError(f"{_subject('the schema', path)} cannot be used: {cause}")
    return [f"In a JSON schema, {_subject(*each)} is not enforced." for each in left_out]


def _subject(keyword: str, path: str) -> str:
    return f"{keyword} of the property {path!a}" if path else keyword


def _respell(node: Schema) -> None:
    """Says the same in words that llguidance knows."""
    for keyword, value in list(node.items()):
        if (keyword, value) in _ALWAYS_TRUE:
            del node[keyword]
        elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
            node[keyword] = int(value)
    match node:
        case {"format": str(name)} if name in _UUID_PATTERNS and "pattern" not in node:
            node["pattern"] = _UUID_PATTERNS[node.pop("format")]
        case {"propertyNames": {"enum": list(keys), **rest}} if (
            rest in ({}, {"type": "string"})
            and all(isinstance(key, str) for key in keys)
            and node.keys().isdisjoint(("properties", "patternProperties"))
            # Copies of copies would grow exponentially.
            and "propertyNames" not in (values := json.dumps(node.get("additionalProperties", True)))
        ):
            node.update(properties={key: json.loads(values) for key in keys}, additionalProperties=False)
            del node["propertyNames"]


def _alone(node: Schema, keyword: str) -> str | None:
    """A schema to try the keyword in, if only some of its values can be enforced."""
    value = node[keyword]
    if keyword in ("format", "pattern") and isinstance(value, str):
        return json.dumps({"type": "string", keyword: value})
    if keyword in _NUMERIC and type(value) is float:
        return json.dumps({"type": "number", keyword: value})
    if keyword in ("minProperties", "maxProperties") and type(value) is int:
        keys = {name: each for name, each in shallow(node).items() if name in ("properties", "required")}
        is_open = node.get("additionalProperties") is not False or "patternProperties" in node
        return json.dumps({**keys, "additionalProperties": is_open, keyword: value})
    return None


def _relax_one_of(schema: Schema, nodes: Sequence[tuple[str, Schema]]) -> list[tuple[str, str]]:
    """A grammar can only take `oneOf` for `anyOf`, which is the same unless the alternatives overlap."""
    choices = [(path, node) for path, node in nodes if "oneOf" in node and "anyOf" not in node]

    def overlaps_among_first(count: int) -> bool:
        for index, (_, node) in enumerate(choices):
            alternatives = node.pop("oneOf" if "oneOf" in node else "anyOf")
            node["oneOf" if index < count else "anyOf"] = alternatives
        return count > 0 and _complaint(json.dumps(schema)).startswith("oneOf")

    if not overlaps_among_first(len(choices)):
        return []
    first = bisect_left(range(1, len(choices)), True, key=overlaps_among_first)
    overlaps_among_first(0)
    return [("the exclusiveness of oneOf", choices[first][0])]


def _has_no_key_left(node: Schema) -> bool:
    """Whether its patterns match listed keys only. llguidance would allow a comma that nothing can follow."""
    patterns, keys = named(node, "patternProperties"), keys_of(node)
    if not (patterns and keys and node.get("additionalProperties") is False):
        return False
    trial = {
        "properties": dict.fromkeys(keys, True),
        "patternProperties": {pattern: inner is not False for pattern, inner in patterns.items()},
        "additionalProperties": False,
    }
    grammar = LLMatcher.grammar_from_json_schema(trial)
    matcher = LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    opening = json.dumps(dict.fromkeys(keys, 0), separators=(",", ":"), ensure_ascii=False)[:-1] + ',"'
    return matcher.try_consume_tokens(list(opening.encode())) < len(opening.encode())


def _complaint(schema: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(schema))
    return messages[0] if failed else ""
