"""Finds tool calls in a model's text as it comes, in any syntax."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from foveal.parsers.schemas import Json
from foveal.tokenizer.tokenizer import Tokenizer


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class ToolSyntax(ABC):
    """One way of writing calls: how to read one, and the rules of a Lark grammar that allow only such."""

    names: ClassVar[Sequence[str]]  # by which `tool_call_parser` chooses it
    sign: ClassVar[str | None] = None  # A chat template that has this text asks for such calls.
    open: str
    close: str
    through_close: re.Pattern[str]  # from after `open`; its first group is the call
    separator = "\n"  # between calls
    brackets = ("{", "}")  # with which the arguments start and end

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @abstractmethod
    def read(self, spelt: str, schemas: Mapping[str, Json | None]) -> tuple[str, object] | None:
        """The name and the arguments. It may raise ValueError instead of giving None."""

    @abstractmethod
    def framing(self, name: str) -> tuple[str, str]:
        """What stands between `open` and the arguments, and between those and `close`."""

    @abstractmethod
    def argument_rules(self, name: str, schema: Json, *, strict: bool) -> list[str]:
        """The rule `name`, and any others, whose names add "_" and more. Raises ValueError."""

    def declaration(self, function: Json) -> Json:
        """A function's definition, as the chat template gets it. It may raise ValueError to leave it so."""
        return function

    def forced_text(self, name: str) -> tuple[str, str]:
        """How every call of this function starts, and how it ends."""
        (head, tail), (first, last) = self.framing(name), self.brackets
        return self.open + head + first, last + tail + self.close

    def tag(self, text: str) -> str:
        """In a grammar: `open` with its separator, or `close` with the framing before it."""
        return quoted(text)

    def lead_rule(self) -> str:
        """`lead` is any TEXT through the next `open`."""
        return f"lead[lazy]: TEXT {quoted(self.open)}"


def quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def unambiguous(pairs: Sequence[tuple[str, object]]) -> Json:
    """An object's entries. Raises ValueError if a name has two values, as either may have been meant."""
    entries = dict(pairs)
    if any(entries[name] is not value and entries[name] != value for name, value in pairs):
        raise ValueError("a name has two values")
    return entries


class ToolCallParser:
    """Gives the same text and calls however its input is cut, so streamed and whole replies agree.

    A call is given once it is complete, since only then is it known to be one. Anything else stays text:
    broken syntax, and names that were not offered. Space before a call, or after the last, is dropped.
    So is a call that the answer's limit cut short, which a client could take for a whole one.
    """

    def __init__(
        self,
        syntax: ToolSyntax,
        schemas: Mapping[str, Json | None],
        *,
        only_first: bool = False,
        only_calls: bool = False,
    ) -> None:
        """`schemas` are by function. `only_calls` says that a last "<tool" is the start of a call."""
        self.calls = 0
        self.said = 0  # characters of the input, through the last words that were given as text
        self._pushed = 0
        self._only_calls = only_calls
        self._syntax, self._schemas, self._only_first = syntax, schemas, only_first
        self._space = ""  # its fate depends on what follows
        self._held = ""  # a possible start of an opening tag, or all since one
        self._follows_call = False

    @property
    def is_in_call(self) -> bool:
        return self._held.startswith(self._syntax.open)

    def finder(self) -> "ToolCallParser":
        """A new one for the same functions, which gives all that it reads."""
        return ToolCallParser(self._syntax, self._schemas)

    def adopt(self, calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
        """Counts calls as its own, and gives those that the request allows."""
        allowed = calls[: 1 - self.calls] if self._only_first else calls
        self.calls += len(allowed)
        return allowed

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[str | ToolCall]:
        self._pushed += len(text)
        if not self._schemas:
            self.said = self._pushed
            return [text] if text else []
        pieces: list[str | ToolCall] = []
        opening, closing = self._syntax.open, self._syntax.close
        searched = len(self._held) - len(closing) if self._held.startswith(opening) else 0
        self._held += text
        while self._held:
            if not self._held.startswith(opening):
                self._give_text(self._end_of_text(is_last and not self._only_calls), pieces)
                if not self._held.startswith(opening):
                    break
            elif closing in self._held[max(0, searched) :] and (
                match := self._syntax.through_close.match(self._held, len(opening))
            ):
                self._give_call(match[1], match.end(), pieces)
            elif is_last:  # models often stop without closing
                self._give_call(
                    without_start_of(closing, self._held[len(opening) :]), len(self._held), pieces, is_cut
                )
            else:
                break
            searched = 0
        if is_last and self._space and not self._follows_call:
            pieces.append(self._space)
        return pieces

    def _end_of_text(self, is_last: bool) -> int:
        held, opening = self._held, self._syntax.open
        if (start := held.find(opening)) >= 0:
            return start
        return len(held if is_last else without_start_of(opening, held))

    def _give_text(self, end: int, pieces: list[str | ToolCall]) -> None:
        text, self._held = self._space + self._held[:end], self._held[end:]
        if words := text.rstrip():
            pieces.append(words)
            self._follows_call = False
            self.said = self._pushed - len(self._held) - len(text) + len(words)
        self._space = text[len(words) :]

    def _give_call(self, spelt: str, end: int, pieces: list[str | ToolCall], is_cut: bool = False) -> None:
        if (call := self._call(spelt)) is None and not is_cut:
            self._give_text(end, pieces)
            return
        pieces += self.adopt([call] if call else [])
        self._space, self._held, self._follows_call = "", self._held[end:], True

    def _call(self, spelt: str) -> ToolCall | None:
        try:
            match self._syntax.read(spelt, self._schemas):
                case name, dict(arguments) if name in self._schemas:
                    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        except (ValueError, RecursionError):
            pass
        return None


def without_start_of(tag: str, text: str) -> str:
    """Leaves off an end of the text that may grow into the tag."""
    start = text.rfind("<")
    return text[:start] if start >= 0 and tag.startswith(text[start:]) else text
