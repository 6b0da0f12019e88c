"""Qwen3.5's calls: a tag for the function, and one for each argument. Strings have no quotes."""

import ast
import json
import re
from collections.abc import Collection, Mapping

from foveal.parsers.hermes import CLOSE, OPEN
from foveal.parsers.schemas import Json, Schema
from foveal.parsers.tool_calls import ToolSyntax, quoted, unambiguous

_END = "\n</parameter>\n"
_VALUE = r"(?:[^<]|<(?!/parameter>))*+"
_FUNCTION = re.compile(
    rf"\s*<function=([^>\n]*)>((?:\s*<parameter=[^>\n]*>{_VALUE}</parameter>)*+)\s*</function>\s*"
)
_PARAMETER = re.compile(rf"<parameter=([^>\n]*)>({_VALUE})</parameter>")
_OPENING = re.compile(r"(^[ \t]*)?<parameter=([^<>\n]*)>", re.MULTILINE)
_PLAIN_NAME = re.compile(r"[\w.$@-]+")
_LONGEST_LITERAL = 2**14  # Python's own parser is slow, and runs on the event loop.


class QwenXml(ToolSyntax):
    names = ("qwen3_xml", "qwen3_coder")
    sign = "<parameter="
    open, close, brackets = OPEN, CLOSE, ("", "")
    # A closing tag inside a value belongs to it.
    through_close = re.compile(
        rf"((?:[^<]|<parameter={_VALUE}</parameter>|<(?!parameter=|{CLOSE[1:]}))*+){CLOSE}"
    )

    def read(self, spelt: str, schemas: Mapping[str, Json | None]) -> tuple[str, object] | None:
        if not (function := _FUNCTION.fullmatch(spelt)):
            return None
        schema = Schema(schemas.get(function[1]))
        declared, pairs = _declared(schema), _PARAMETER.findall(function[2])
        texts = unambiguous([(_name(key, declared), _trimmed(text)) for key, text in pairs])
        arguments = {}
        for key, text in texts.items():
            # A value whose closing tag is missing or misspelt has swallowed the next parameter.
            if any(found[1] is not None or found[2] in declared for found in _OPENING.finditer(text)):
                return None
            node, is_required = declared.get(key, (True, False))
            types = _types(schema, node)
            if text.strip() or "string" in types or not types or is_required:
                arguments[key] = _typed(text, types)
        return function[1], arguments

    def framing(self, name: str) -> tuple[str, str]:
        return f"\n<function={name}>\n", "</function>\n"

    def argument_rules(self, name: str, schema: Json, *, strict: bool) -> list[str]:
        whole, parts, rules = Schema(schema, strict=strict), [], []
        root = whole.resolved(schema)
        whole.check_enforced(root, ("properties", "required", "additionalProperties"))
        for index, (key, node, is_required) in enumerate(whole.properties(root)):
            if ">" in key or "\n" in key:
                raise ValueError(f"the name {key!a:.100} cannot be written in this model's calls")
            values = []
            for number, branch in enumerate(whole.branches(node)):
                values.append(own := f"{name}_{index}_{number}")
                rules += _value_rules(whole, own, branch)
            opening = quoted(f"<parameter={key}>\n")
            parts.append(f"({opening} ({' | '.join(values)}))" + ("" if is_required else "?"))
        return [f"{name}: " + (" ".join(parts) or '""'), *rules]


def _value_rules(schema: Schema, name: str, branch: Json) -> list[str]:
    """The value, through its closing tag."""
    if "enum" in branch:
        spelt = (value if isinstance(value, str) else json.dumps(value) for value in branch["enum"])
        return [f"{name}: " + " | ".join(quoted(text + _END) for text in spelt)]
    if branch["type"] == "string":
        schema.check_enforced(branch, ("minLength", "maxLength"))
        text = rf"(/(?s:.){schema.count(branch, 'Length')}/ & ~/(?s:.*)<(\/parameter>|parameter=)(?s:.*)/)"
        return [f"{name}: {name.upper()}", f"{name.upper()}: {text} {quoted(_END)}"]
    return [f"{name}: {name}_json {quoted(_END)}", schema.json_rule(f"{name}_json", branch)]


def _declared(schema: Schema) -> dict[str, tuple[object, bool]]:
    """Each parameter's schema, and whether it is required."""
    try:
        return {
            name: (node, needed) for name, node, needed in schema.properties(schema.resolved(schema.root))
        }
    except (ValueError, RecursionError):
        return {}


def _name(spelt: str, declared: Collection[str]) -> str:
    name = spelt if spelt in declared else spelt.strip(" \"'")
    if not (name in declared or _PLAIN_NAME.fullmatch(name)):
        raise ValueError("a parameter's tag holds more than a name")
    return name


def _trimmed(text: str) -> str:
    return text.removeprefix("\n").removesuffix("\n")


def _types(schema: Schema, node: object) -> set[str]:
    """Empty if the schema does not say."""
    try:
        branches = [] if node is True else schema.branches(node)
    except (ValueError, RecursionError):
        return set()
    listed = {_type_of(value) for branch in branches for value in branch.get("enum", ())}
    return listed | {"number" if b["type"] == "integer" else b["type"] for b in branches if "type" in b}


def _type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def _typed(text: str, types: set[str]) -> object:
    """It stays a string unless it spells a value of a type that fits better.

    Raises ValueError if it spells none, and may not be a string.
    """
    may_be_string = "string" in types or not types
    try:
        value = _value(text.strip(), as_python=not may_be_string or text.strip() in ("True", "False", "None"))
        json.dumps(value, allow_nan=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if may_be_string:
            return text
        raise ValueError("a value is of none of its types") from None
    if isinstance(value, str):
        return text if may_be_string else _typed(value, types)
    return text if "string" in types and _type_of(value) not in types else value


def _value(text: str, *, as_python: bool) -> object:
    """Some templates write earlier calls' values as Python does, and the model follows them."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=unambiguous)
    except json.JSONDecodeError:
        # Python would also read 1,000 as a pair.
        if (
            as_python
            and len(text) < _LONGEST_LITERAL
            and text.startswith(("[", "{", "True", "False", "None"))
        ):
            return ast.literal_eval(text)
        raise
