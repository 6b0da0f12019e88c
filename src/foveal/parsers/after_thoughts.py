"""Lets an answer think freely, and holds only what follows to its grammar."""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import numpy as np

from foveal.parsers.thoughts import Phase, Thoughts
from foveal.structured_outputs.matcher import GrammarError, Matcher


def all_tokens_but(banned: Collection[int], vocab_size: int) -> bytes:
    allowed = np.ones(vocab_size, np.uint8)
    allowed[list(banned)] = 0
    return np.packbits(allowed, bitorder="little").tobytes()


class AfterThoughts:
    """Stands in for an answer's `Matcher`."""

    def __init__(self, grammar: Matcher, thoughts: Thoughts, phase: Phase, while_thinking: bytes) -> None:
        """`while_thinking` is a mask without the end tokens, as thoughts alone would not fit the grammar."""
        self._grammar, self._thoughts, self._while_thinking = grammar, thoughts, while_thinking
        self._phase = phase

    def copy(self) -> "AfterThoughts":
        return AfterThoughts(self._grammar.copy(), self._thoughts, self._phase, self._while_thinking)

    def allowed(self) -> bytes:
        if self._phase == "open":
            return self._while_thinking
        mask = bytearray(self._grammar.allowed())
        if (mark := self._next_mark()) is not None:
            mask[mark >> 3] |= 1 << (mark & 7)
        return bytes(mask)

    def allowed_after(self, draft: Sequence[int]) -> Iterator[bytes]:
        """A draft ends where the phase could change."""
        if self._phase == "over":
            return self._grammar.allowed_after(draft)
        thinking = takewhile(self._thoughts.close.__ne__, draft) if self._phase == "open" else ()
        return (self._while_thinking for _ in thinking)

    def advance(self, token_id: int) -> bool:
        if self._phase == "open":
            self._phase = "closed" if token_id == self._thoughts.close else "open"
        elif token_id == self._next_mark():
            self._phase = "open" if self._phase == "possible" else "over"
        else:
            self._phase = "over"
            return self._grammar.advance(token_id)
        return False

    def error(self) -> GrammarError | None:
        return self._grammar.error()

    def _next_mark(self) -> int | None:
        """A token that may come in place of the grammar's first."""
        return {"possible": self._thoughts.open, "closed": self._thoughts.gap}.get(self._phase)
