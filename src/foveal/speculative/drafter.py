"""Drafts one answer's next tokens, for as far as they are likely enough to be worth their rows."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.speculative.sources import TAIL_TOKENS, Guess, History, InHistory, InReference, Reference

# How often a guess is right, by its kind and strength, until the answer itself has shown otherwise.
_PRIORS = {
    "suffix": (0.2, 0.4, 0.7, 0.85, 0.9),
    "aligned": (0.3, 0.6, 0.7),
    "reference": (0.2, 0.4, 0.7, 0.85, 0.93),
    "resumed": (0.05, 0.5),
}
_PRIOR_WEIGHT, _KIND_WEIGHT = 6.0, 2.0
_KIND_MEMORY, _TOKEN_MEMORY = 0.97, 0.9
_MOST_CAUGHT_UP = 65  # tokens, after steps in which it was not asked
# In a large batch, guessing itself is some 5% of a step, so a drafter that keeps missing takes a pause.
_MOST_MISSES, _PAUSE_TOKENS = 8, 24


class Drafted(NamedTuple):
    token_id: int
    is_from_reference: bool


class _State(NamedTuple):
    tail: str
    history: InHistory
    reference: InReference


class Drafter:
    """Each token of the answer scores the guesses that were made for it, drafted or not.

    So a source that goes wrong is soon left out, and one that recovers is noticed at no cost.
    """

    def __init__(self, prompt: Sequence[int], reference: Reference | None) -> None:
        self._history, self._reference = History(prompt), reference
        tail = self._history.text[-TAIL_TOKENS:]
        self._state = _State(tail, self._history.after(InHistory(), tail), InReference())
        self._scores: dict[tuple[str, int | str], tuple[float, float]] = {}  # right guesses, and all
        self._misses = self._paused_until = 0

    def propose(self, token_ids: Sequence[int], most: int, fixed_rows: float) -> list[Drafted]:
        """`token_ids` is the sequence so far. Beside its own rows, it pays for `fixed_rows` of each step."""
        if len(token_ids) < self._paused_until:
            self._history.text += "".join(map(chr, token_ids[len(self._history.text) :]))
            return []
        self._catch_up(token_ids[len(self._history.text) :])
        if self._misses >= _MOST_MISSES and fixed_rows < 1:
            self._misses, self._paused_until = 0, len(token_ids) + _PAUSE_TOKENS
            return []
        draft: list[Drafted] = []
        state, chance, expected = self._state, 1.0, 1.0
        while len(draft) < most and (guesses := self._guesses(state)):
            likelihood, guess = max((self._likelihood(each, state), each) for each in guesses)
            chance *= likelihood
            if chance <= expected / (fixed_rows + 1 + len(draft)):  # it would lower the tokens for each row
                break
            expected += chance
            is_from_reference = any(
                each.token_id == guess.token_id and each.kind in ("reference", "resumed") for each in guesses
            )
            draft.append(Drafted(guess.token_id, is_from_reference))
            state = self._after(state, guess.token_id)
        return draft

    def _catch_up(self, new: Sequence[int]) -> None:
        self._history.text += "".join(map(chr, new[:-_MOST_CAUGHT_UP]))
        for token_id in new[-_MOST_CAUGHT_UP:]:
            guesses = self._guesses(self._state)
            self._misses = 0 if any(each.token_id == token_id for each in guesses) else self._misses + 1
            for guess in guesses:
                for key, memory in zip(_keys(guess, self._state), (_KIND_MEMORY, _TOKEN_MEMORY), strict=True):
                    right, made = self._scores.get(key, (0.0, 0.0))
                    self._scores[key] = right * memory + (guess.token_id == token_id), made * memory + 1
            self._history.text += chr(token_id)
            self._state = self._after(self._state, token_id)

    def _guesses(self, state: _State) -> list[Guess]:
        from_reference = self._reference.guesses(state.reference) if self._reference else ()
        return [*self._history.guesses(state.history), *from_reference]

    def _after(self, state: _State, token_id: int) -> _State:
        tail = state.tail[1 - TAIL_TOKENS :] + chr(token_id)
        reference = self._reference.after(state.reference, tail) if self._reference else state.reference
        return _State(tail, self._history.after(state.history, tail), reference)

    def _likelihood(self, guess: Guess, state: _State) -> float:
        """The prior, moved by this kind's record, and then by its record after this very token."""
        priors = _PRIORS[guess.kind]
        likelihood = priors[min(guess.strength, len(priors) - 1)]
        for key, weight in zip(_keys(guess, state), (_PRIOR_WEIGHT, _KIND_WEIGHT), strict=True):
            right, made = self._scores.get(key, (0.0, 0.0))
            likelihood = (right + weight * likelihood) / (made + weight)
        return likelihood


def _keys(guess: Guess, state: _State) -> list[tuple[str, int | str]]:
    return [(guess.kind, min(guess.strength, 4)), (guess.kind, state.tail[-1])]
