"""Splits an answer, as it comes, into its thoughts, its text and its tool calls."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from foveal.parsers.thoughts import Phase, Thoughts, ThoughtSyntax, unforced
from foveal.parsers.tool_calls import ToolCall, ToolCallParser, without_start_of


class Thought(NamedTuple):
    text: str


Piece: TypeAlias = Thought | str | ToolCall


class AnswerParser:
    """Gives the same pieces however its input is cut. Line breaks around the thoughts are dropped.

    A call within thoughts is a draft if an answer follows them. Otherwise it is the answer.
    """

    def __init__(self, calls: ToolCallParser, thoughts: Thoughts | None, prompt: Sequence[int]) -> None:
        self._calls, self._marks = calls, thoughts.marks if thoughts else None
        self._phase: Phase = unforced(thoughts.phase_after(prompt)) if thoughts else "over"
        self._drafts = _Drafts(calls.finder())
        self._held = ""
        self._label = ""  # may come next
        self._is_blank = True  # the open thought has no words yet
        self._break = ""  # goes between two thoughts

    @property
    def calls(self) -> int:
        return self._calls.calls

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        if (marks := self._marks) is None:
            return [*self._calls.push(text, is_last=is_last, is_cut=is_cut)]
        self._held += text
        pieces: list[Piece] = []
        steps = {"possible": self._begin, "closed": self._begin, "open": self._think, "over": self._answer}
        while steps[self._phase](marks, pieces, is_last):
            pass
        if is_last and self._phase != "over":
            thought, calls = self._drafts.end(are_meant=not is_cut)
            pieces += [Thought(thought), *self._calls.adopt(calls)]
        pieces += self._calls.push("", is_last=is_last, is_cut=is_cut)
        return [piece for piece in pieces if piece != Thought("")]

    # Each step takes what it is sure of from the start of what is held, and tells whether to go on.

    def _begin(self, marks: ThoughtSyntax, pieces: list[Piece], is_last: bool) -> bool:
        if self._phase == "closed":
            self._held = self._held.lstrip("\n")
        if not (self._held.strip() if self._phase == "closed" else self._held):
            return False
        if opens := self._takes(marks.open, is_last):
            self._open(marks.label)
        elif closes := self._takes(marks.close, is_last):
            self._phase = "closed"
        elif opens is None or closes is None:
            return False
        else:
            pieces.append(Thought(self._drafts.end(are_meant=False)[0]))
            self._phase, self._drafts = "over", _Drafts(self._calls.finder())
        return True

    def _think(self, marks: ThoughtSyntax, pieces: list[Piece], is_last: bool) -> bool:
        if self._label and self._takes(self._label, is_last) is None:
            return False
        self._label = ""
        if self._is_blank:  # The model may repeat the mark with which its prompt ends.
            self._held = self._held.lstrip("\n")
            if (opens := self._takes(marks.open, is_last)) is not False:
                self._label = marks.label.rstrip() if opens else ""
                return bool(opens)
        held = self._held
        thought, closed, self._held = held.partition(marks.close)
        if closed:
            thought, self._phase = thought.rstrip("\n"), "closed"
        else:
            thought = (held if is_last else without_start_of(marks.close, held)).rstrip("\n")
            self._held = held[len(thought) :]
        if thought:
            pieces.append(Thought(self._drafts.push(self._break * self._is_blank + thought)))
            self._is_blank, self._break = False, "\n"
        return bool(closed)

    def _answer(self, marks: ThoughtSyntax, pieces: list[Piece], is_last: bool) -> bool:
        # Only a label tells a later thought from a mention of its mark.
        opening = marks.open + marks.label.rstrip()
        text, found, self._held = self._held.partition(opening) if marks.label else (self._held, "", "")
        if marks.label and not (found or is_last):
            sure = without_start_of(opening, text)
            text, self._held = sure, text[len(sure) :]
        pieces += self._calls.push(text)
        if found and self._calls.is_in_call:
            pieces += self._calls.push(found)
        elif found:
            self._open("")
        return bool(found)

    def _open(self, label: str) -> None:
        self._phase, self._label, self._is_blank = "open", label.rstrip(), True

    def _takes(self, mark: str, is_last: bool) -> bool | None:
        """Whether what is held starts with it, which is then taken off. None if it is too early to tell."""
        if self._held.startswith(mark):
            self._held = self._held.removeprefix(mark)
            return True
        return None if mark.startswith(self._held) and not is_last else False


class _Drafts:
    """Holds back the calls with which thoughts end so far, and remembers the last that came together."""

    def __init__(self, finder: ToolCallParser) -> None:
        self._finder = finder
        self._unsent, self._sent = "", 0
        self._calls: list[ToolCall] = []
        self._ends_in_call = False

    def push(self, thought: str, *, is_last: bool = False) -> str:
        """What is surely thought."""
        self._unsent += thought
        for piece in self._finder.push(thought, is_last=is_last):
            if isinstance(piece, ToolCall):
                self._calls = [*self._calls, piece] if self._ends_in_call else [piece]
            self._ends_in_call = isinstance(piece, ToolCall)
        count, self._sent = self._finder.said - self._sent, self._finder.said
        sure, self._unsent = self._unsent[:count], self._unsent[count:]
        return sure

    def end(self, *, are_meant: bool) -> tuple[str, list[ToolCall]]:
        """The rest of the thoughts, and the calls if they are meant."""
        sure = self.push("", is_last=True)
        rest = "" if are_meant and self._ends_in_call else self._unsent
        return sure + rest, self._calls if are_meant else []
