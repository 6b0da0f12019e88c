"""How models mark what they think before they answer, and whether a prompt leaves its answer thinking."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

from foveal.errors import ConfigError
from foveal.tokenizer.tokenizer import Tokenizer

Phase: TypeAlias = Literal["possible", "open", "closed", "over"]
"""Thoughts may yet be opened, are open, have just been closed, or have no more part in the answer."""


class ThoughtSyntax(NamedTuple):
    """The marks around a model's thoughts. All but `label` are single tokens."""

    names: Sequence[str]  # by which `reasoning_parser` chooses it
    open: str
    close: str
    turn: str  # opens each turn of a chat
    label: str = ""  # follows `open`; with one, thoughts may also come later in an answer
    switch: str = ""  # if there is one, the model thinks only where the prompt has it
    gap: str = ""  # the model writes it after `close`


THINK = ThoughtSyntax(("qwen3", "deepseek_r1"), "<think>", "</think>", "<|im_start|>", gap="\n\n")


def unforced(phase: Phase) -> Phase:
    """Unless a grammar holds it, a model may open its thoughts even where its prompt did not ask for any."""
    return "open" if phase == "open" else "possible"


@dataclass(frozen=True)
class Thoughts:
    """A syntax's marks, and their ids in one vocabulary."""

    marks: ThoughtSyntax
    open: int
    close: int
    turn: int | None
    switch: int | None
    gap: int | None

    @classmethod
    def of(cls, marks: ThoughtSyntax, tokenizer: Tokenizer) -> Self:
        opening, closing, turn, switch = map(
            tokenizer.id_of, (marks.open, marks.close, marks.turn, marks.switch)
        )
        if opening is None or closing is None:
            raise ConfigError(
                f"reasoning_parser={marks.names[0]!r} needs the tokens {marks.open} and {marks.close}, "
                "which this model's tokenizer lacks."
            )
        gap = tokenizer.encode(marks.gap)
        return cls(marks, opening, closing, turn, switch, gap[0] if len(gap) == 1 else None)

    def phase_after(self, prompt: Sequence[int]) -> Phase:
        """Marks in earlier turns, such as those that a user typed, do not count."""
        last = next((each for each in reversed(prompt) if each in (self.open, self.close, self.turn)), None)
        if last == self.open:
            return "open"
        if self.switch is not None:  # such a model may think again after each tool's result
            return "possible" if self.switch in prompt else "over"
        return "over" if last == self.close else "possible"

    def next_phase(self, phase: Phase, token_id: int, *, is_space: bool) -> Phase:
        if phase == "open":
            return "closed" if token_id == self.close else "open"
        if token_id == self.open and self.may_open(phase):
            return "open"
        return "closed" if phase == "closed" and is_space else "over"

    def may_open(self, phase: Phase) -> bool:
        return phase != "over" or bool(self.marks.label)

    def are_spared_by(self, stops: Sequence[str]) -> bool:
        """Stop strings are meant for the answer, unless one has a mark of thoughts."""
        return not any(mark in stop for stop in stops for mark in (self.marks.open, self.marks.close))

    def count(self, prompt: Sequence[int], answer: Sequence[int]) -> int:
        """The answer's tokens that are thoughts or their marks."""
        count, phase = 0, unforced(self.phase_after(prompt))
        for token_id in answer:
            before, phase = phase, self.next_phase(phase, token_id, is_space=token_id == self.gap)
            count += "open" in (before, phase)
        return count
