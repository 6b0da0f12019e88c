"""Refuses input that is far too large for the context, before any work is spent on it.

Escaping, the template and the tokenizer take microseconds for each value and a hundred bytes for each
character, and a body can hold millions of either.
"""

from collections.abc import Mapping

from foveal.errors import too_long
from foveal.prompt.conversation import TEXT_FIELDS

# Up to these, a prompt is counted exactly however small the context is.
ALWAYS_COUNTED = 2**20  # characters, and tokens
_VALUES_ALWAYS_COUNTED = 2**15
# Far above the average of any text, and of any conversation.
_CHARACTERS_PER_TOKEN, _VALUES_PER_TOKEN = 32, 4
_HOLDERS_OF_PARTS = ("content", "output")
_FIELDS_OF_A_PART = 8  # any more count as values
_TEXT_FIELDS = frozenset(TEXT_FIELDS.values())


def check_characters(count: int, max_length: int) -> None:
    if count > max(ALWAYS_COUNTED, _CHARACTERS_PER_TOKEN * max_length):
        raise too_long(max_length, f"it has at least {count:,} characters, far more than fit")


def check_values(count: int, max_length: int) -> None:
    if count > max(_VALUES_ALWAYS_COUNTED, _VALUES_PER_TOKEN * max_length):
        raise too_long(
            max_length, f"it has at least {count:,} messages, items and other values, far more than fit"
        )


def check_bulk(material: object, max_length: int) -> None:
    """`material` is messages, tools or whatever else a template gets. Media counts as one value an item."""
    pending: list[tuple[object, object]] = [(None, material)]
    values = characters = 0
    while pending:
        key, value = pending.pop()
        characters += sum(len(text) for text in (key, value) if isinstance(text, str))
        if not isinstance(value, list | tuple | Mapping):
            continue
        values += len(value)
        if key in _HOLDERS_OF_PARTS and not isinstance(value, Mapping):
            values += sum(
                max(0, len(part) - _FIELDS_OF_A_PART) for part in value if isinstance(part, Mapping)
            )
        check_values(values, max_length)
        if isinstance(value, Mapping):
            pending += value.items()
        else:
            pending += ((None, _text_of(entry) if key in _HOLDERS_OF_PARTS else entry) for entry in value)
    check_characters(characters, max_length)


def _text_of(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    texts = (text for field in _TEXT_FIELDS if isinstance(text := part.get(field), str))
    return max(texts, key=len, default=None)
