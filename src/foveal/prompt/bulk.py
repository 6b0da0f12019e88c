"""Refuses input that is far too large for the context, before any work is spent on it.

Escaping, the template and the tokenizer take microseconds for each value and a hundred bytes for each
character, and a body can hold millions of either.
"""

from collections.abc import Mapping

from foveal.errors import PromptTooLongError

# Up to these, a prompt is counted exactly however small the context is.
ALWAYS_COUNTED = 2**20  # characters, and tokens
_VALUES_ALWAYS_COUNTED = 2**15
# Far above the average of any text, and of any conversation.
_CHARACTERS_PER_TOKEN, _VALUES_PER_TOKEN = 32, 4
_HOLDERS_OF_PARTS = ("content", "output")


def check_characters(count: int, max_length: int) -> None:
    if count > max(ALWAYS_COUNTED, _CHARACTERS_PER_TOKEN * max_length):
        raise _too_much(f"{count:,} characters", max_length)


def check_values(count: int, max_length: int) -> None:
    if count > max(_VALUES_ALWAYS_COUNTED, _VALUES_PER_TOKEN * max_length):
        raise _too_much(f"{count:,} messages, items and other values", max_length)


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
        check_values(values, max_length)
        if isinstance(value, Mapping):
            pending += value.items()
        else:
            pending += ((None, _text_of(entry) if key in _HOLDERS_OF_PARTS else entry) for entry in value)
    check_characters(characters, max_length)


def _text_of(part: object) -> object:
    return part.get("text") if isinstance(part, Mapping) else part


def _too_much(amount: str, max_length: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"The prompt has at least {amount}, far more than fit in max_model_len ({max_length}).", "prompt"
    )
