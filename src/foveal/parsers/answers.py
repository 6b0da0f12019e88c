"""Splits an answer, as it comes, into its thoughts, its text and its tool calls."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.parsers.thoughts import Phase, Thoughts
from foveal.parsers.tool_calls import ToolCall, ToolCallParser, without_start_of


class Thought(NamedTuple):
    text: str


class AnswerParser:
    """Gives the same pieces however its input is cut. Line breaks around the thoughts are dropped."""

    def __init__(self, calls: ToolCallParser, thoughts: Thoughts | None, prompt: Sequence[int]) -> None:
        self._calls, self._marks = calls, thoughts.marks if thoughts else None
        # A model may open its thoughts even where its prompt did not ask for any.
        is_open = thoughts and thoughts.phase_after(prompt) == "open"
        self._phase: Phase = "open" if is_open else "possible" if thoughts else "over"
        self._held, self._label, self._has_thought = "", "", False

    @property
    def calls(self) -> int:
        return self._calls.calls

    def push(
        self, text: str, *, is_last: bool = False, is_cut: bool = False
    ) -> list[Thought | str | ToolCall]:
        self._held += text
        thought = self._think(is_last)
        text = ""
        if self._phase == "over":
            text, self._held = self._held, ""
        return [
            *([Thought(thought)] if thought else []),
            *self._calls.push(text, is_last=is_last, is_cut=is_cut),
        ]

    def _think(self, is_last: bool) -> str:
        """Takes what is surely thought from the start of what is held."""
        if (marks := self._marks) is None:
            return ""
        if self._phase == "possible" and (found := self._takes(marks.open, is_last)) is not None:
            self._phase, self._label = ("open", marks.label) if found else ("over", "")
        if self._label and self._takes(self._label, is_last) is not None:
            self._label = ""
        thought = ""
        if self._phase == "open" and not self._label:
            held = self._held if self._has_thought else self._held.lstrip("\n")
            thought, closed, self._held = held.partition(marks.close)
            if closed:
                thought, self._phase = thought.rstrip("\n"), "closed"
            else:
                thought = (held if is_last else without_start_of(marks.close, held)).rstrip("\n")
                self._held = held[len(thought) :]
            self._has_thought |= bool(thought)
        if self._phase == "closed":
            self._held = self._held.lstrip("\n")
            self._phase = "over" if self._held else "closed"
        return thought

    def _takes(self, mark: str, is_last: bool) -> bool | None:
        """Whether what is held starts with it, which is then taken off. None if it is too early to tell."""
        if self._held.startswith(mark):
            self._held = self._held.removeprefix(mark)
            return True
        return None if mark.startswith(self._held) and not is_last else False
