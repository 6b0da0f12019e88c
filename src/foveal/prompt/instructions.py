"""Puts instructions that a chat template would drop into the turn beside them.

None moves past another message, so that a chat's prompt still begins as it did a turn before.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeAlias

from foveal.prompt.conversation import Message
from foveal.prompt.items import Attachment

_Parts: TypeAlias = list[str | Attachment]
_FROM_OUTSIDE = ("user", "tool")


def with_instructions_in_turns(messages: Sequence[Message], *, shows_first: bool) -> list[Message]:
    """For a template that shows no later system message. Those at the start become one, if it shows that."""
    placed: list[Message] = []
    waiting: _Parts = []  # for the next turn, as the last one was not a user's or a tool's
    for are_instructions, run in groupby(messages, lambda message: message.role == "system"):
        if not are_instructions:
            first, *others = run
            if waiting and first.role in _FROM_OUTSIDE:
                first = replace(first, parts=_joined(waiting, first.parts))
            elif waiting:
                placed.append(Message("user", waiting, {}))
            placed += [first, *others]
            waiting = []
            continue
        parts = _joined(*(message.parts for message in run))
        if placed and placed[-1].role in _FROM_OUTSIDE:
            placed[-1] = replace(placed[-1], parts=_joined(placed[-1].parts, parts))
        elif shows_first and not placed:
            placed.append(Message("system", parts, {}))
        else:
            waiting = parts
    return [*placed, Message("user", waiting, {})] if waiting else placed


def _joined(*contents: _Parts) -> _Parts:
    """With blank lines between. Texts that meet become one, as templates differ in what they put between."""
    runs: list[_Parts] = []
    for first, *others in filter(any, contents):
        if runs and isinstance(runs[-1][0], str):
            runs[-1].append("\n\n")
        elif runs:
            runs.append(["\n\n"])
        if runs and isinstance(first, str):
            runs[-1].append(first)
        else:
            runs.append([first])
        runs += [[part] for part in others]
    return ["".join(map(str, run)) if isinstance(run[0], str) else run[0] for run in runs] or [""]
