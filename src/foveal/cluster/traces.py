"""What a request leaves in a replica's caches, judged from its JSON alone. A wrong guess costs only time."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from foveal.server.protocol.wire import Json

_MEDIA_FIELDS = {"image", "image_url", "image_embeds", "image_data", "video", "video_url", "video_data"}
_MEDIA_FIELDS |= {"file_data", "file_url"}
_PROMPT_FIELDS = ("messages", "input", "prompt", "text", "input_ids")
_BLOCK_CHARACTERS, _BLOCK_IDS = 256, 64
_MOST = 4096  # of either kind, so that one request cannot push out all that is known


class Traces(NamedTuple):
    media: Sequence[bytes] = ()
    prefixes: Sequence[bytes] = ()  # of the prompt, shortest first


def traces_of(body: Json, owner: str = "") -> Traces:
    prompt = next((body[name] for name in _PROMPT_FIELDS if body.get(name)), None)
    try:
        salt = _digest(owner.encode(), body.get("cache_salt"))
        media = [_digest(salt, source) for source in _sources(body)[:_MOST]]
        prefixes = [_digest(salt, [body.get("model"), body.get("lora_path")])]
        for piece in _pieces(prompt):
            prefixes.append(_digest(prefixes[-1], piece))
    except RecursionError:  # the replica will say what is wrong with it
        return Traces()
    return Traces(media, prefixes[1:])


def _sources(body: Json) -> list[str]:
    sources: list[str] = []
    pending: list[tuple[Any, bool]] = [(body, False)]
    while pending:
        value, is_media = pending.pop()
        if isinstance(value, dict):
            holds_source = is_media or value.get("type") in ("image", "video")
            pending += [
                (inner, key in _MEDIA_FIELDS or (holds_source and key in ("url", "path")))
                for key, inner in value.items()
            ]
        elif isinstance(value, list):
            pending += [(inner, is_media) for inner in value if not isinstance(inner, int)]
        elif is_media and isinstance(value, str):
            sources.append(value)
    return sources


def _pieces(prompt: object) -> Iterator[object]:
    """Messages, or whole blocks of a raw prompt: those which a longer prompt would repeat."""
    if isinstance(prompt, str | list) and prompt:
        size = (
            _BLOCK_CHARACTERS if isinstance(prompt, str) else _BLOCK_IDS if isinstance(prompt[0], int) else 1
        )
        for index in range(min(len(prompt) // size, _MOST)):
            yield prompt[index * size : (index + 1) * size]


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.sha256(before + json.dumps(value, sort_keys=True).encode()).digest()[:16]
