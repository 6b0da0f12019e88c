"""Shows tools, calls and results as text, in the Hermes form, where a template has no place for them."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from foveal.errors import Place, at
from foveal.options import checks
from foveal.parsers.hermes import CLOSE, OPEN
from foveal.parsers.schemas import Json
from foveal.prompt.conversation import text_of

_OFFER = """These functions are at your disposal, one to a line:
<tools>
{tools}
</tools>

To use one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_CLOSING_TAG = re.compile(r"</(?=tool(?:s|_call|_response)>)")


def present_tools(
    messages: Sequence[Json], places: Sequence[Place | None], tools: Sequence[Json], template: str
) -> tuple[Sequence[Json], Sequence[Json]]:
    """The messages and the tools to give to the template. The planner escapes all this like any text."""
    if "tool_calls" not in template:
        messages = _with_calls_as_text(messages, places)
    if not tools or not messages or "tools" in template:
        return messages, tools
    offer = _OFFER.format(tools="\n".join(map(_spelt, tools)))
    if messages[0].get("role") in ("system", "developer"):
        with at(places[0]):
            content = _joined(_parts(messages[0]), "\n\n" + offer)
        return [{**messages[0], "content": content}, *messages[1:]], ()
    return [{"role": "system", "content": offer}, *messages], ()


def _with_calls_as_text(messages: Sequence[Json], places: Sequence[Place | None]) -> list[Json]:
    """Each message keeps its place, so that errors count them as the caller does."""
    shown: list[Json] = []
    for place, message in zip(places, messages, strict=True):
        with at(place):
            made = () if (given := message.get("tool_calls")) is None else checks.items("tool_calls", given)
            if message.get("role") == "tool":
                if made:
                    checks.refuse("tool_calls", "empty in a tool's result", made)
                result = [_inert(part) if isinstance(part, str) else part for part in _parts(message)]
                content = _joined(["<tool_response>\n", *result], "\n</tool_response>")
                shown.append({"role": "user", "content": content})
            elif made:
                said = _parts(message)
                calls = "\n".join(map(_call, made))
                content = _joined(said, "\n" + calls if any(said) else calls)
                shown.append({**message, "tool_calls": None, "content": content})
            else:
                shown.append(message)
    return shown


def _call(call: object) -> str:
    function = checks.mapping("function", checks.mapping("a tool call", call).get("function"))
    name, arguments = checks.text("a tool call's name", function.get("name")), function.get("arguments")
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
        return f"{OPEN}\n{_spelt({'name': name, 'arguments': parsed})}\n{CLOSE}"
    except (ValueError, RecursionError):
        checks.refuse("a tool call's arguments", "JSON", arguments)


def _parts(message: Json) -> list[Any]:
    """Text parts become strings."""
    content = "" if message.get("content") is None else message["content"]
    parts = [content] if isinstance(content, str) else checks.items("content", content)
    return [part if (text := text_of(part)) is None else text for part in parts]


def _joined(parts: Sequence[Any], ending: str) -> list[Any]:
    """Neighbouring strings become one, as templates differ in what they put between parts."""
    runs = groupby((*parts, ending), lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]


def _spelt(value: object) -> str:
    return _inert(json.dumps(value, ensure_ascii=False))


def _inert(text: str) -> str:
    """So that it cannot close the tag around it. In JSON, the escaped slash means the same."""
    return _CLOSING_TAG.sub(r"<\\/", text)
