"""Ends an answer's thoughts once they have taken their number of tokens."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from foveal.parsers.thoughts import Phase, Thoughts
from foveal.structured_outputs.constraint import Constraint
from foveal.structured_outputs.matcher import GrammarError


class Spending(NamedTuple):
    phase: Phase
    left: int  # tokens


class ThoughtBudget:
    """Stands in for an answer's `Matcher`. With nothing left, thoughts must close and may not open again."""

    def __init__(
        self, inner: Constraint | None, thoughts: Thoughts, state: Spending, vocab_size: int
    ) -> None:
        self._inner, self._thoughts, self._state, self._vocab_size = inner, thoughts, state, vocab_size

    def copy(self) -> "ThoughtBudget":
        return ThoughtBudget(
            self._inner and self._inner.copy(), self._thoughts, self._state, self._vocab_size
        )

    def allowed(self) -> bytes | None:
        return self._narrowed(self._inner.allowed() if self._inner else None, self._state)

    def allowed_after(self, draft: Sequence[int]) -> Iterator[bytes | None]:
        state, masks = self._state, self._inner.allowed_after(draft) if self._inner else repeat(None)
        for token_id, mask in zip(draft, masks, strict=False):
            state = self._after(state, token_id)
            yield self._narrowed(mask, state)

    def advance(self, token_id: int) -> bool:
        self._state = self._after(self._state, token_id)
        return self._inner is not None and self._inner.advance(token_id)

    def error(self) -> GrammarError | None:
        return self._inner.error() if self._inner else None

    def _after(self, state: Spending, token_id: int) -> Spending:
        phase = self._thoughts.next_phase(state.phase, token_id, is_space=token_id == self._thoughts.gap)
        return Spending(phase, state.left - (phase == "open"))

    def _narrowed(self, mask: bytes | None, state: Spending) -> bytes | None:
        if state.left > 0 or not self._thoughts.may_open(state.phase):
            return mask
        size, thoughts = -(-self._vocab_size // 8), self._thoughts
        if state.phase == "open":
            return (1 << thoughts.close).to_bytes(size, "little")
        bits = bytearray(mask or b"\xff" * size)
        bits[thoughts.open >> 3] &= ~(1 << (thoughts.open & 7))
        return bytes(bits)
