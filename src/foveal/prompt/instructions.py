"""Moves system messages that a chat template would drop to a place where it shows them."""

from collections.abc import Sequence
from dataclasses import replace

from foveal.prompt.conversation import Message
from foveal.utils.notices import notice_once


def joined_to_first(messages: Sequence[Message], role: str) -> list[Message]:
    """Their text goes into one system message at the start, or else before the first user's text."""
    said, rest = [], []
    for message in messages:
        texts = [part for part in message.parts if isinstance(part, str)]
        if message.role == "system" and len(texts) == len(message.parts):  # media must keep their order
            said.append(texts)
        else:
            rest.append(message)
    user = next((index for index, message in enumerate(rest) if message.role == "user"), None)
    in_place = 1 if role == messages[0].role == "system" else 0
    if len(said) <= in_place or (role == "user" and user is None):
        return list(messages)
    notice_once(
        f"The chat template would drop a system message, so it is joined to the first {role} message."
    )
    text = "\n\n".join(filter(None, map("\n".join, said)))
    if role == "system" or user is None:
        return [Message("system", [text], {}), *rest]
    first, *others = rest[user].parts
    opening = [f"{text}\n\n{first}"] if isinstance(first, str) else [f"{text}\n\n", first]
    rest[user] = replace(rest[user], parts=[*opening, *others])
    return rest
