"""Finds tool calls in a model's text, in the Hermes form that Qwen writes."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# A closing tag inside a JSON string belongs to the arguments.
_THROUGH_CLOSE = re.compile(rf'((?:[^"<]|"(?:[^"\\]|\\.)*+"|(?!{CLOSE})<)*+){CLOSE}', re.DOTALL)
_UNFINISHED_CLOSE = re.compile(r"<(/[a-z_]{0,9})?\Z")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class ToolCallParser:
    """Gives the same text and calls however its input is cut, so streamed and whole replies agree.

    A call is given once it is complete, since only then is it known to be one. Anything else stays text:
    broken JSON, and names that were not offered. Space before a call, or after the last, is dropped.
    So is a call that the answer's limit cut short, which a client could take for a whole one.
    """

    def __init__(self, names: Collection[str], *, only_first: bool = False, only_calls: bool = False) -> None:
        """With `only_calls` a grammar forces them, so that any text can only be the start of one."""
        self.calls = 0
        self._only_calls = only_calls
        self._names, self._only_first = names, only_first
        self._space = ""  # its fate depends on what follows
        self._held = ""  # a possible start of OPEN, or all since one
        self._follows_call = False

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[str | ToolCall]:
        if not self._names:
            return [text] if text else []
        pieces: list[str | ToolCall] = []
        searched = len(self._held) - len(CLOSE) if self._held.startswith(OPEN) else 0
        self._held += text
        while self._held:
            if not self._held.startswith(OPEN):
                self._give_text(self._end_of_text(is_last), pieces)
                if not self._held.startswith(OPEN):
                    break
            elif CLOSE in self._held[max(0, searched) :] and (
                match := _THROUGH_CLOSE.match(self._held, len(OPEN))
            ):
                self._give_call(match[1], match.end(), pieces)
            elif is_last:  # models often stop without closing
                self._give_call(
                    _UNFINISHED_CLOSE.sub("", self._held[len(OPEN) :]), len(self._held), pieces, is_cut
                )
            else:
                break
            searched = 0
        if is_last and self._space and not self._follows_call:
            pieces.append(self._space)
        return [piece for piece in pieces if not (self._only_calls and isinstance(piece, str))]

    def _end_of_text(self, is_last: bool) -> int:
        held = self._held
        if (start := held.find(OPEN)) >= 0:
            return start
        start = held.rfind("<")
        return start if start >= 0 and not is_last and OPEN.startswith(held[start:]) else len(held)

    def _give_text(self, end: int, pieces: list[str | ToolCall]) -> None:
        text, self._held = self._space + self._held[:end], self._held[end:]
        if words := text.rstrip():
            pieces.append(words)
            self._follows_call = False
        self._space = text[len(words) :]

    def _give_call(self, spelt: str, end: int, pieces: list[str | ToolCall], is_cut: bool = False) -> None:
        if (call := self._call(spelt)) is None and not is_cut:
            self._give_text(end, pieces)
            return
        if call and not (self._only_first and self.calls):
            pieces.append(call)
            self.calls += 1
        self._space, self._held, self._follows_call = "", self._held[end:], True

    def _call(self, spelt: str) -> ToolCall | None:
        try:
            match json.loads(spelt, strict=False):
                case {"name": str(name), **rest} if name in self._names and rest.keys() <= {"arguments"}:
                    if isinstance(arguments := rest.get("arguments", {}), dict):
                        return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        except (ValueError, RecursionError):
            pass
        return None
