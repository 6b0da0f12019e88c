"""Reads chat messages in OpenAI's form or in transformers', and takes their media out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from foveal.core.units import Modality
from foveal.errors import Place, RequestError, at
from foveal.media.image import DEFAULT_MAX_TOKENS
from foveal.options import checks
from foveal.options.unknown_fields import Unsupported, check_spelling, instead, known_fields
from foveal.prompt.embeddings import Precomputed
from foveal.prompt.files import PDF_OPTIONS, take_file
from foveal.prompt.frames import FRAME_OPTIONS
from foveal.prompt.items import BACKGROUND, Attachment, option_names
from foveal.prompt.processor import Processor

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
MODALITY_OF: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "video": "video",
    "video_url": "video",
}
DETAILS = ("auto", "high", "low", "original")
# Each type of text part, and the field that holds its text.
TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
_PART_TYPES = ("text", *MODALITY_OF, "file", *list(TEXT_FIELDS)[1:])
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
_OF_OTHER_PARTS = instead("Send it in a part of its own.", "text", "file", *MODALITY_OF)
# Those of any family, and those of qwen-vl-utils.
_MEDIA_OPTIONS = (
    *("size", "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width", "do_resize"),
    *("do_image_splitting", "max_slice_nums", "use_image_id", "max_dynamic_patch", "max_soft_tokens"),
    *(*FRAME_OPTIONS, "nframes", "min_frames", "max_frames", "sample_fps", "video_start", "video_end"),
)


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
    for name in extras.keys() - _MESSAGE_FIELDS:
        check_spelling(str(name), _MESSAGE_FIELDS)
    if "tool_calls" in extras:
        extras["tool_calls"] = [_tool_call(call) for call in checks.items("tool_calls", extras["tool_calls"])]
    if _is_blank(content) and "refusal" in extras:  # OpenAI gives it in place of the content.
        content = extras.pop("refusal")
    if content is None and role in ("assistant", "tool"):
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


def _typed(given: object) -> tuple[str, dict[str, Any]]:
    """A part's type, and its other fields."""
    part = {key: value for key, value in checks.mapping("a content part", given).items() if value is not None}
    kind = part.pop("type", next((kind for kind in _PART_TYPES if kind in part), None))
    if kind in ("audio", "audio_url", "input_audio"):
        raise RequestError(f"Audio is not supported, so send a transcript in place of {kind}.", "messages")
    if kind not in _PART_TYPES:
        checks.refuse("a content part's type", f"one of {', '.join(_PART_TYPES)}", kind)
    return "image_url" if kind == "input_image" else kind, part


def text_of(given: object) -> str | None:
    """None for a part that holds media."""
    if isinstance(given, str):
        return checks.text("content", given)
    kind, part = _typed(given)
    if (field := TEXT_FIELDS.get(kind)) is None:
        return None
    return checks.text(field, known_fields(part, ["type", field], _OF_OTHER_PARTS).get(field))


def read_part(given: object, processor: Processor) -> str | Attachment:
    if (text := text_of(given)) is not None:
        return text
    kind, part = _typed(given)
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
        checks.refuse("detail", "auto, high, low or original", detail)
    modality = MODALITY_OF.get(kind, "image")  # as a file's pages are
    names = (
        option_names(processor) - processor.image_only_options if modality == "video" else processor.options
    )
    options = known_fields(part, ["type", "detail", *names], _unsupported_beside(frozenset(names)))
    return Attachment(
        modality, source, {name: options[name] for name in options if name in names}, detail == "low"
    )


@cache
def _unsupported_beside(options: frozenset[str]) -> dict[str, Unsupported]:
    advice = f"This model takes these options in such a part: {', '.join(sorted(options)) or 'none'}."
    return {
        **_OF_OTHER_PARTS,
        **dict.fromkeys(_MEDIA_OPTIONS, Unsupported(advice, ())),
        **instead("Send it in media_io_kwargs.", BACKGROUND, DEFAULT_MAX_TOKENS, *PDF_OPTIONS),
        **instead("Send the data in a data: URL.", "file_id", "base64", "data", "source"),
    }
