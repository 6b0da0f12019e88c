"""Bans the token that would complete a bad word, or repeat an n-gram of the answer."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Self, TypeAlias

import numpy as np

from foveal.options.sampling import SamplingParams
from foveal.structured_outputs.constraint import Constraint
from foveal.structured_outputs.matcher import GrammarError
from foveal.tokenizer.escapes import escape_marks
from foveal.tokenizer.tokenizer import Tokenizer

# A run of tokens is known by a polynomial hash, so that a long one costs no more than a short one.
_BASE, _PRIME = 0x5851F42D4C957F2D14057B7EF767814F, 2**127 - 1
_Followers: TypeAlias = "array[int]"  # the tokens that may not come after a run


class Bans:
    """Stands in for an answer's `Matcher`, and narrows its masks if it has one. The prompt does not count."""

    def __init__(
        self,
        grammar: Constraint | None,
        words: Mapping[int, Mapping[int, _Followers]],
        ngram_size: int,
        vocab_size: int,
    ) -> None:
        """`words` is by the length and then the hash of all of a word but its last token."""
        self._grammar, self._words = grammar, words
        self._ngram_size, self._vocab_size = ngram_size, vocab_size
        self._hashes = [0]  # of each prefix of the answer
        self._ngrams: dict[int, _Followers] = {}

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        grammar: Constraint | None,
        tokenizer: Tokenizer,
        vocab_size: int,
    ) -> Self:
        words: dict[int, dict[int, _Followers]] = {}
        for text in _spellings(params.bad_words or ()):
            if (ids := tokenizer.encode(escape_marks(text))) and ids[-1] < vocab_size:
                of_its_length = words.setdefault(len(ids) - 1, {})
                of_its_length.setdefault(reduce(_extended, ids[:-1], 0), array("i")).append(ids[-1])
        return cls(grammar, words, params._ngram_size, vocab_size)

    def copy(self) -> "Bans":
        """For an answer that has yet to begin."""
        return Bans(self._grammar and self._grammar.copy(), self._words, self._ngram_size, self._vocab_size)

    def allowed(self) -> bytes | None:
        return self._narrowed(self._grammar.allowed() if self._grammar else None)

    def allowed_after(self, draft: Sequence[int]) -> Iterator[bytes | None]:
        of_grammar = self._grammar.allowed_after(draft) if self._grammar else [None] * len(draft)
        masks: list[bytes | None] = []
        for token_id, mask in zip(draft, of_grammar, strict=False):
            self._push(token_id)
            masks.append(self._narrowed(mask))
        for _ in masks:
            self._pop()
        return iter(masks)

    def advance(self, token_id: int) -> bool:
        self._push(token_id)
        return self._grammar is not None and self._grammar.advance(token_id)

    def error(self) -> GrammarError | None:
        return self._grammar.error() if self._grammar else None

    def _push(self, token_id: int) -> None:
        if (run := self._open_ngram()) is not None:
            self._ngrams.setdefault(run, array("i")).append(token_id)
        self._hashes.append(_extended(self._hashes[-1], token_id))

    def _pop(self) -> None:
        self._hashes.pop()
        if (run := self._open_ngram()) is not None:
            self._ngrams[run].pop()
            if not self._ngrams[run]:
                del self._ngrams[run]

    def _open_ngram(self) -> int | None:
        """The hash of the tokens that the next one makes an n-gram of."""
        return self._last(self._ngram_size - 1) if 0 < self._ngram_size <= len(self._hashes) else None

    def _last(self, count: int) -> int:
        return (self._hashes[-1] - self._hashes[-1 - count] * _power(count)) % _PRIME

    def _narrowed(self, mask: bytes | None) -> bytes | None:
        found = [runs.get(self._last(size)) for size, runs in self._words.items() if size < len(self._hashes)]
        if (run := self._open_ngram()) is not None:
            found.append(self._ngrams.get(run))
        if not (banned := [followers for followers in found if followers]):
            return mask
        bits = np.frombuffer(bytearray(mask or b"\xff" * -(-self._vocab_size // 8)), np.uint8)
        ids = np.concatenate(banned)
        np.bitwise_and.at(bits, ids >> 3, ~(1 << (ids & 7)).astype(np.uint8))
        return bits.tobytes()


def _spellings(words: Iterable[str]) -> set[str]:
    """A word has other tokens after a space than at the start of a line."""
    bare = {word.lstrip() for word in words} - {""}
    return {*words, *bare, *(" " + word for word in bare)}


def _extended(run: int, token_id: int) -> int:
    return (run * _BASE + token_id + 1) % _PRIME


@lru_cache(1024)
def _power(exponent: int) -> int:
    return pow(_BASE, exponent, _PRIME)
