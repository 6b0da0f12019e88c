"""Anthropic's content blocks as chat messages."""

from collections.abc import Iterator, Mapping, Sequence, Set

from foveal.errors import Place, RequestError, at
from foveal.options import checks
from foveal.options.unknown_fields import instead, known_fields
from foveal.parsers.tool_calls import quoted
from foveal.server.protocol.wire import Json
from foveal.utils.notices import notice_for_client

_OF_ANY_BLOCK = ("type", "cache_control")
_OF_CHAT_MESSAGES = instead("Send it as a block in content.", "tool_calls", "function_call", "images")


def conversation(system: object, messages: Sequence[Json]) -> tuple[list[Place], list[Json]]:
    """The messages, and where in the body each came from."""
    with at(Place("system")):
        instructions = _instructions(system or [])
    given = [(Place("system"), {"role": "system", "content": instructions})] if instructions else []
    given += [(Place("messages", index), message) for index, message in enumerate(messages)]
    places, turns = [], []
    for place, message in given:
        with at(place):
            own = list(_turns(known_fields(message, ("role", "content"), _OF_CHAT_MESSAGES)))
        places += [place] * len(own)
        turns += own
    return places, turns


def show_references(turns: Sequence[Json], tools: Sequence[Json], deferred: Set[str]) -> list[Json]:
    """Defines a deferred tool where it is first referred to, and gives the tools that are left for the top.

    Claude Code sends such a tool only once it is loaded, so at the top it would change the cached prompt.
    """
    unshown = {tool["function"]["name"]: tool for tool in tools}
    for part in (part for turn in turns for part in turn["content"] if part["type"] == "tool_reference"):
        name = part.pop("name")
        tool = unshown.pop(name, None) if name in deferred else None
        definition = f"{quoted(tool)}\n" if tool else ""
        part.update(type="text", text=f"The tool {name} is available.\n{definition}")
    return list(unshown.values() or tools)  # A template explains how to call only if it has a tool.


def _instructions(system: object) -> str:
    """Claude Code's first block is for Anthropic's accounts. It varies, and so would defeat the cache."""
    parts = (part for block in _blocks(system) for part in _parts(block))
    texts = [checks.text("a block's text", part.get("text")) for part in parts]
    return "\n".join(text for text in texts if not text.startswith("x-anthropic-billing-header:"))


def _turns(message: Json) -> Iterator[Json]:
    """The results of tools are messages of their own, before the rest of theirs."""
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        checks.refuse("role", "user, assistant or system", role)
    turn: Json = {"role": role, "content": []}
    blocks = _blocks(message.get("content"))
    for block in blocks:
        match block.get("type"), role:
            case "tool_result", "user":
                yield _result(block)
            case "tool_use", "assistant":
                turn.setdefault("tool_calls", []).append(_call(block))
            case "thinking", "assistant":
                thought = _fields(block, "thinking", "signature").get("thinking")
                turn["reasoning"] = turn.get("reasoning", "") + checks.text("thinking", thought)
            case "redacted_thinking", "assistant":
                notice_for_client("A redacted_thinking block is not shown to the model.")
            case _:
                turn["content"] += _parts(block)
    if turn["content"] or role != "user" or not blocks:
        yield turn


def _blocks(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [dict(checks.mapping("a content block", block)) for block in checks.items("content", content)]


def _fields(block: Json, *known: str) -> Json:
    return known_fields(block, (*_OF_ANY_BLOCK, *known))


def _call(block: Json) -> Json:
    fields = _fields(block, "id", "name", "input", "caller")
    arguments = dict(checks.mapping("input", fields.get("input", {})))
    function = {"name": checks.text("name", fields.get("name")), "arguments": arguments}
    return {"id": fields.get("id"), "type": "function", "function": function}


def _result(block: Json) -> Json:
    fields = _fields(block, "tool_use_id", "content", "is_error")
    failure = (
        [{"type": "text", "text": "Error: "}] if fields.get("is_error") else []
    )  # no template has a mark
    parts = [part for each in _blocks(fields.get("content", "")) for part in _parts(each)]
    return {"role": "tool", "tool_call_id": fields.get("tool_use_id"), "content": [*failure, *parts]}


def _parts(block: Json) -> list[Json]:
    """A block's other fields go to the planner, which takes a model's options and refuses the rest."""
    kind, rest = block.get("type"), {key: value for key, value in block.items() if key not in _OF_ANY_BLOCK}
    if kind == "text":
        return [{"type": "text", "text": _fields(block, "text", "citations", "parsed_output").get("text")}]
    if kind == "tool_reference":  # `show_references` turns it into text.
        return [
            {"type": kind, "name": checks.text("tool_name", _fields(block, "tool_name").get("tool_name"))}
        ]
    if kind not in ("image", "document"):
        checks.refuse(
            "a content block's type",
            "text, image or document, or one for tools or thoughts that suits the role",
            kind,
        )
    source = checks.mapping("source", rest.pop("source", None))
    if kind == "image":
        return [{**rest, "type": "image_url", "image_url": {"url": _url(source, "base64 or url")}}]
    if checks.mapping("citations", rest.pop("citations", None) or {}).get("enabled"):
        raise RequestError("citations are not supported. Ask for quotations in the prompt.")
    headings = [(name, text) for name in ("title", "context") if (text := rest.pop(name, None))]
    parts = [{"type": "text", "text": checks.text(name, text) + "\n"} for name, text in headings]
    if source.get("type") in ("text", "content"):
        inner = _blocks(source.get("data" if source["type"] == "text" else "content"))
        if any(each.get("type") == "document" for each in inner):
            raise RequestError("A document cannot hold a document.")
        return [*parts, *(part for each in inner for part in _parts(each)), {"type": "text", "text": "\n"}]
    field = "file_url" if source.get("type") == "url" else "file_data"
    return [*parts, {**rest, "type": "file", "file": {field: _url(source, "base64, url, text or content")}}]


def _url(source: Mapping[str, object], types: str) -> str:
    if source.get("type") == "url":
        return checks.text("source.url", source.get("url"))
    if source.get("type") != "base64":
        checks.refuse("a source's type", types, source.get("type"))
    return "data:;base64," + checks.text("source.data", source.get("data"))  # the content tells its type
