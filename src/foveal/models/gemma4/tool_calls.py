"""Gemma 4's calls: much like JSON, but with bare keys, and with a special token on each side of a string."""

import json
import re
from collections.abc import Mapping

from foveal.errors import ConfigError
from foveal.models.gemma4.declarations import declaration
from foveal.parsers.schemas import Json, Schema
from foveal.parsers.tool_calls import ToolSyntax, quoted, unambiguous
from foveal.tokenizer.tokenizer import Tokenizer

_QUOTE = '<|"|>'
_STRING = r'<\|"\|>((?:[^<]|<(?!\|"\|>))*+)<\|"\|>'
_KEY = r"""[^\s{}\[\],:<"'`][^{}\[\],:<"`]*+"""
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'  # The model sometimes falls back on JSON.
_CALL = re.compile(r"\s*call:([^{]*+)(\{.*\})\s*", re.DOTALL)
_STRING_OR_KEY = re.compile(rf"{_STRING}|(?<=[{{,])\s*+({_KEY})(?=:)|{_JSON_STRING}", re.DOTALL)
_MOST_RULES = 20_000


class GemmaCalls(ToolSyntax):
    names = ("gemma4",)
    open, close, separator = "<|tool_call>", "<tool_call|>", ""
    through_close = re.compile(r"((?:[^<]|<(?!tool_call\|>))*+)<tool_call\|>")

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self._ids = {token: tokenizer.id_of(token) for token in (self.open, self.close, _QUOTE)}
        if None in self._ids.values():
            raise ConfigError("tool_call_parser='gemma4' needs tokens that this model's tokenizer lacks.")

    def read(self, spelt: str, schemas: Mapping[str, Json | None]) -> tuple[str, object] | None:
        if not (call := _CALL.fullmatch(spelt)):
            return None
        as_json = _STRING_OR_KEY.sub(_in_json, call[2])
        return call[1].strip(), json.loads(as_json, strict=False, object_pairs_hook=unambiguous)

    def declaration(self, function: Json) -> Json:
        return declaration(function)

    def framing(self, name: str) -> tuple[str, str]:
        return f"call:{name}", ""

    def tag(self, text: str) -> str:
        return f"<[{self._ids[text]}]>"

    def lead_rule(self) -> str:
        return f"lead: TEXT {self.tag(self.open)}"

    def argument_rules(self, name: str, schema: Json, *, strict: bool) -> list[str]:
        grammar = _Grammar(name, Schema(schema, strict=strict), self.tag(_QUOTE))
        return [f"{name}: {grammar.value(schema)}", *grammar.rules]


def _in_json(found: re.Match[str]) -> str:
    string, key = found.groups()
    return quoted(key.rstrip()) if key else found[0] if string is None else quoted(string)


class _Grammar:
    """Each method gives an expression, and adds the rules that it names."""

    def __init__(self, prefix: str, schema: Schema, quote: str) -> None:
        self.rules: list[str] = []
        self._prefix, self._schema, self._quote = prefix, schema, quote
        self._names: dict[str, str] = {}  # by subschema, so that one may hold itself

    def value(self, node: object) -> str:
        if (key := json.dumps(node)) not in self._names:
            name = self._names[key] = self._new_name(key)
            self.rules.append(f"{name}: " + " | ".join(map(self._branch, self._schema.branches(node))))
        return self._names[key]

    def _new_name(self, key: str | None = None) -> str:
        if len(self._names) > _MOST_RULES:
            raise ValueError("it is too large")
        name = f"{self._prefix}_{len(self._names)}"
        return self._names.setdefault(key or name, name)

    def _rule(self, expression: str) -> str:
        self.rules.append(f"{(name := self._new_name())}: {expression}")
        return name

    def _branch(self, node: Json) -> str:
        schema = self._schema
        match node.get("type"):
            case None:
                return " | ".join(map(self._literal, node["enum"]))
            case "string":
                schema.check_enforced(node, ("minLength", "maxLength"))
                return f"{self._quote} /(?s:.){schema.count(node, 'Length')}/ {self._quote}"
            case "array":
                schema.check_enforced(node, ("items", "minItems", "maxItems"))
                schema.count(node, "Items")
                return self._list(
                    "[]", self.value(node.get("items", True)), node.get("minItems", 0), node.get("maxItems")
                )
            case "object":
                schema.check_enforced(node, ("properties", "required", "additionalProperties"))
                return self._object(node)
        self.rules.append(schema.json_rule(name := self._new_name(), node))
        return name

    def _literal(self, value: object) -> str:
        if isinstance(value, list | dict):
            raise ValueError("a list or an object in enum cannot be enforced in this model's calls")
        return (
            f"{self._quote} {quoted(value)} {self._quote}"
            if isinstance(value, str)
            else quoted(json.dumps(value))
        )

    def _list(self, brackets: str, item: str, least: int = 0, most: int | None = None) -> str:
        more = (
            "*"
            if most is None and least < 2
            else f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        )
        items = "" if most == 0 else item if most == 1 else f'{item} ("," {item}){more}'
        return f'"{brackets[0]}" {items if least or not items else f"({items})?"} "{brackets[1]}"'

    def _object(self, node: Json) -> str:
        properties, others = self._schema.properties(node), node.get("additionalProperties", True)
        if not properties and others is not False:
            return self._list("{}", self._rule(f'/[\\w.-]+/ ":" {self.value(others)}'))
        # Built from the last key, in the template's order: `first` has no comma before it, and `later` has.
        first = later = '""'
        for key, value, is_required in sorted(properties, key=lambda each: each[0].lower(), reverse=True):
            if not re.fullmatch(_KEY, key):
                raise ValueError(f"the name {key!a:.100} cannot be written in this model's calls")
            entry = f"{quoted(key + ':')} {self.value(value)} {later}"
            first = self._rule(entry if is_required else f"{entry} | {first}")
            later = self._rule(f'"," {entry}' if is_required else f'"," {entry} | {later}')
        return f'"{{" {first} "}}"'
