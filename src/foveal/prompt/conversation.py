"""Reads chat messages in OpenAI's form or in transformers', and takes their media out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal import checks
from foveal.errors import Place, RequestError, at
from foveal.prompt.embeddings import Precomputed
from foveal.prompt.files import take_file
from foveal.prompt.items import Attachment, option_names
from foveal.prompt.processor import Processor
from foveal.units import Modality

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
MODALITY_OF: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "video": "video",
    "video_url": "video",
}
DETAILS = ("auto", "high", "low")
_PART_TYPES = ("text", *MODALITY_OF, "file")


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | Attachment]
    extras: Mapping[str, Any]  # such as `name` and `tool_calls`, for the template


def read_messages(
    messages: object, processor: Processor, places: Sequence[Place | None] | None = None
) -> list[Message]:
    if not checks.items("messages", messages):
        raise RequestError("messages is empty.", "messages")
    conversation = []
    for index, message in enumerate(checks.items("messages", messages)):
        with at(places[index] if places else Place("messages", index)):
            conversation.append(_message(checks.mapping("a message", message), processor))
    return conversation


def _message(message: Mapping[str, Any], processor: Processor) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        checks.refuse("role", f"one of {', '.join(ROLES)}", role)
    extras = {
        key: value
        for key, value in message.items()
        if key not in ("role", "content") and not _is_blank(value)
    }
    if "tool_calls" in extras:
        extras["tool_calls"] = [_tool_call(call) for call in checks.items("tool_calls", extras["tool_calls"])]
    if content is None and role == "assistant":
        content = ""
    if not isinstance(content, str | list | tuple):
        checks.refuse("content", "a string or a list of parts", content)
    parts = [content] if isinstance(content, str) else content or [""]
    return Message(role, [read_part(part, processor) for part in parts], extras)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def _tool_call(call: object) -> Mapping[str, Any]:
    """The protocol sends arguments as JSON text, and templates expect them parsed."""
    fields = checks.mapping("a tool call", call)
    function = checks.mapping("function", fields.get("function"))
    if not isinstance(function.get("arguments"), str):
        return fields
    try:
        return {**fields, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError):
        checks.refuse("a tool call's arguments", "JSON", function["arguments"])


def read_part(given: object, processor: Processor) -> str | Attachment:
    if isinstance(given, str):
        return checks.text("content", given)
    part = {key: value for key, value in checks.mapping("a content part", given).items() if value is not None}
    kind = part.pop("type", next((kind for kind in _PART_TYPES if kind in part), None))
    if kind not in _PART_TYPES:
        checks.refuse("a content part's type", f"one of {', '.join(_PART_TYPES)}", kind)
    if kind == "text":
        return checks.text("text", checks.mapping("a text part", part, ["text"]).get("text"))

    part.pop("uuid", None)  # caches go by content, so a name adds nothing
    source = part.pop(next((key for key in ("url", "path") if key in part), kind), None)
    if kind == "file":
        own = checks.mapping("a file part's file", source)
        part = {key: value for key, value in own.items() if value is not None} | part
        source = take_file(part)
    elif kind == "image_embeds":
        source = Precomputed(source)
    elif isinstance(source, Mapping):
        part = {**source, **part}
        source = checks.text(f"{kind}.url", part.pop("url", None))
    if (detail := part.pop("detail", None)) not in (None, *DETAILS):
        checks.refuse("detail", "auto, high or low", detail)
    modality = MODALITY_OF.get(kind, "image")  # as a file's pages are
    names = (
        option_names(processor) - processor.image_only_options if modality == "video" else processor.options
    )
    return Attachment(modality, source, checks.mapping(f"the {kind} part", part, names), detail == "low")
