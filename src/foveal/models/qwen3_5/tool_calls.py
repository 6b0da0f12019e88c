"""Qwen3.5's calls: a tag for the function, and one for each argument. Strings have no quotes."""

import json
import re
from collections.abc import Mapping

from foveal.parsers.hermes import CLOSE, OPEN
from foveal.parsers.schemas import Json, Schema
from foveal.parsers.tool_calls import ToolSyntax, quoted

_END = "\n</parameter>\n"
_VALUE = r"(?:[^<]|<(?!/parameter>))*+"
_FUNCTION = re.compile(
    rf"\s*<function=([^>\n]*)>((?:\s*<parameter=[^>\n]*>{_VALUE}</parameter>)*+)\s*</function>\s*"
)
_PARAMETER = re.compile(rf"<parameter=([^>\n]*)>({_VALUE})</parameter>")
_OF_PYTHON = {"True": True, "False": False, "None": None}  # as some templates write them


class QwenXml(ToolSyntax):
    names = ("qwen3_xml", "qwen3_coder")
    open, close, brackets = OPEN, CLOSE, ("", "")
    # A closing tag inside a value belongs to it.
    through_close = re.compile(
        rf"((?:[^<]|<parameter={_VALUE}</parameter>|<(?!parameter=|{CLOSE[1:]}))*+){CLOSE}"
    )

    def read(self, spelt: str, schemas: Mapping[str, Json | None]) -> tuple[str, object] | None:
        if not (function := _FUNCTION.fullmatch(spelt)):
            return None
        schema = Schema(schemas.get(function[1]))
        texts = {
            key: text.removeprefix("\n").removesuffix("\n") for key, text in _PARAMETER.findall(function[2])
        }
        return function[1], {key: _typed(text, _types(schema, key)) for key, text in texts.items()}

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
        text = rf"(/(?s:.){schema.count(branch, 'Length')}/ & ~/(?s:.*)<\/parameter>(?s:.*)/)"
        return [f"{name}: {name.upper()}", f"{name.upper()}: {text} {quoted(_END)}"]
    return [f"{name}: {name}_json {quoted(_END)}", schema.json_rule(f"{name}_json", branch)]


def _types(schema: Schema, key: str) -> set[str]:
    """Empty if the schema does not say."""
    try:
        nodes = [node for name, node, _ in schema.properties(schema.resolved(schema.root)) if name == key]
        branches = [branch for node in nodes for branch in schema.branches(node)]
    except (ValueError, RecursionError):
        return set()
    listed = {_type_of(value) for branch in branches for value in branch.get("enum", ())}
    return listed | {"number" if b["type"] == "integer" else b["type"] for b in branches if "type" in b}


def _type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def _typed(text: str, types: set[str]) -> object:
    """It stays a string unless it spells a value of a type that fits better."""
    try:
        value = _OF_PYTHON[text.strip()] if text.strip() in _OF_PYTHON else json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) or ("string" in types and _type_of(value) not in types) else value
