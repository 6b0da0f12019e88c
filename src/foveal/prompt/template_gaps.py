"""Finds by trial what a chat template would drop or refuse, and makes up for it or says so."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeAlias

from foveal.errors import RequestError
from foveal.prompt.conversation import Message
from foveal.prompt.instructions import with_instructions_in_turns
from foveal.prompt.items import Attachment

_NUMBERED = re.compile(r"\[probe (\d+)\]", re.IGNORECASE)

Trial: TypeAlias = Callable[[Sequence[Message], Mapping[str, Any]], str | None]
"""Lays messages out with these variables. It gives None if the template refuses them."""


class TemplateGaps:
    def __init__(self, source: str, trial: Trial, turn_token: str) -> None:
        self._try, self._turn_token = trial, turn_token
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._places_of = cache(self._probe_places)

    def rearranged(self, messages: Sequence[Message]) -> Sequence[Message]:
        return self._with_a_user(self._with_instructions_shown(self._with_words_shown(messages)))

    def _with_instructions_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not any(message.role in ("system", "developer") for message in messages):
            return messages
        if not (self._knows_developer and all(self._places_of("developer"))):
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        shows_first, shows_later = self._places_of("system")
        return messages if shows_later else with_instructions_in_turns(messages, shows_first=shows_first)

    def _with_words_shown(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Llama 3's template drops what is said beside a call, so that becomes a message of its own."""
        shown: list[Message] = []
        for message in messages:
            if "tool_calls" in message.extras and any(message.parts) and self._drops_words_beside_calls:
                shown += [replace(message, extras={}), replace(message, parts=[""])]
            else:
                shown.append(message)
        return shown

    def _with_a_user(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Qwen3.5's template refuses a chat in which no user speaks, so one says nothing at its start."""
        said = (message.parts[0] for message in messages if message.role == "user")
        if not (all(map(_is_a_result, said)) and self._needs_a_user):
            return messages
        start = int(messages[0].role in ("system", "developer"))
        return [*messages[:start], Message("user", [""], {}), *messages[start:]]

    def with_a_turn_open(self, text: str, variables: Mapping[str, Any]) -> str:
        """Some templates end the model's turn after words beside a call, and then open no other."""
        turn, asked = self._turn_token, [Message("user", ["[probe]"], {})]
        ending = (self._try(asked, variables) or "").partition("[probe]")[2]
        closing, found, opening = ending.partition(turn) if turn else ("", "", "")
        if not (found and closing.strip() and closing in text.rpartition(turn)[2]):
            return text
        return text.rpartition(closing)[0] + closing + turn + opening

    def check_shown(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        """Lays the same conversation out with a number for each text and call, and looks for every one."""
        roles: list[str] = []

        def number(role: str) -> str:
            roles.append(role)
            return f"[probe {len(roles) - 1}]"

        def numbered(message: Message) -> Message:
            role, extras = message.role, dict(message.extras)
            parts = [number(role) if isinstance(p, str) and p.strip() else p for p in message.parts]
            if calls := extras.get("tool_calls"):
                extras["tool_calls"] = [
                    {**c, "function": {**c["function"], "name": number(role)}} for c in calls
                ]
            return Message(role, parts, extras)

        if (text := self._try(list(map(numbered, messages)), variables)) is None:
            return
        shown = set(_NUMBERED.findall(text))
        if lost := next((role for index, role in enumerate(roles) if str(index) not in shown), None):
            remedy = "Put it right after its call" if lost == "tool" else "Send it in another role"
            raise RequestError(
                f"The chat template would leave out part of a message whose role is {lost}. "
                f"{remedy}, or use another template.",
                "messages",
            )

    @cached_property
    def _needs_a_user(self) -> bool:
        return self._try([Message("system", ["x"], {})], {}) is None

    @cached_property
    def _drops_words_beside_calls(self) -> bool:
        call = {"id": "x" * 9, "type": "function", "function": {"name": "x", "arguments": {}}}
        turns = Message("user", ["x"], {}), Message("assistant", ["[probe]"], {"tool_calls": [call]})
        text = self._try(turns, {})
        return text is not None and "[probe]" not in text

    def _probe_places(self, role: str) -> tuple[bool, bool]:
        """Whether the template shows an instruction at the start, and whether it shows one anywhere."""

        def is_shown(*before: str) -> bool:
            turns = [*((other, "x") for other in before), (role, "[probe]"), ("user", "x")]
            return "[probe]" in (self._try([Message(who, [said], {}) for who, said in turns], {}) or "")

        return is_shown(), is_shown() and is_shown(role, role) and is_shown("user", "assistant")


def _is_a_result(part: str | Attachment) -> bool:
    """Some clients send a tool's result as a user's message."""
    return isinstance(part, str) and part.lstrip().startswith("<tool_response>")
