"""Calls as JSON between tags, which Qwen writes up to its third generation."""

import json
import re
from collections.abc import Mapping

from foveal.parsers.schemas import Json
from foveal.parsers.tool_calls import ToolSyntax, quoted, unambiguous
from foveal.structured_outputs.compiler import json_rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolSyntax):
    names = ("hermes",)
    open, close = OPEN, CLOSE
    # A closing tag inside a JSON string belongs to the arguments.
    through_close = re.compile(rf'((?:[^"<]|"(?:[^"\\]|\\.)*+"|(?!{CLOSE})<)*+){CLOSE}', re.DOTALL)

    def read(self, spelt: str, schemas: Mapping[str, Json | None]) -> tuple[str, object] | None:
        match json.loads(spelt, strict=False, object_pairs_hook=unambiguous):
            case {"name": str(name), **rest} if rest.keys() <= {"arguments"}:
                return name, rest.get("arguments", {})
        return None

    def framing(self, name: str) -> tuple[str, str]:
        return f'\n{{"name": {quoted(name)}, "arguments": ', "}\n"

    def argument_rules(self, name: str, schema: Json, *, strict: bool) -> list[str]:
        return [json_rule(name, schema, strict=strict)]
