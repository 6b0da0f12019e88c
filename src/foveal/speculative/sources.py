"""Where guesses come from. A source's state is a value, so that a draft can advance a copy of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from foveal.tokenizer.escapes import escape_marks
from foveal.tokenizer.tokenizer import Tokenizer

_MATCH_TOKENS = (1, 2, 3, 4, 6, 10)
TAIL_TOKENS = max(_MATCH_TOKENS)
_WINDOW_BYTES = 200  # of a reference, tokenised at a time
_MOST_CHARACTERS = 2**18  # of a reference, since each search holds up every request's step
_SURE_BYTES = 12  # a match this long is no accident


class Guess(NamedTuple):
    token_id: int
    kind: str
    strength: int  # how well its source has matched, from 0


class InHistory(NamedTuple):
    match: int = 0  # where the longest match of the last tokens goes on
    length: int = 0
    aligned: int = 0  # where an earlier match would go on, had the tokens that differed been the same
    since_mismatch: int = 0


class History:
    """The prompt and the answer so far. A token is a character here, so that searching is `str`'s."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self.text = "".join(map(chr, token_ids))

    def guesses(self, state: InHistory) -> Iterator[Guess]:
        if state.length and state.match < len(self.text):
            yield Guess(ord(self.text[state.match]), "suffix", state.length.bit_length() - 1)
        if state.aligned not in (0, state.match) and state.aligned < len(self.text):
            yield Guess(ord(self.text[state.aligned]), "aligned", min(state.since_mismatch, 2))

    def after(self, state: InHistory, tail: str) -> InHistory:
        """`tail` is the last tokens, the new one included."""
        text, token = self.text, tail[-1]
        goes_on = state.length and text[state.match : state.match + 1] == token
        match, length = (state.match + 1, state.length + 1) if goes_on else (0, 0)
        for longer in _MATCH_TOKENS:
            if length < longer <= len(tail):
                if (found := text.rfind(tail[-longer:], 0, len(text) - 1)) < 0:
                    break
                match, length = found + longer, longer
        # Tags and tables repeat with a number or a word changed, so one mismatch does not end an alignment.
        if state.aligned and text[state.aligned : state.aligned + 1] == token:
            return InHistory(match, length, state.aligned + 1, state.since_mismatch + 1)
        if state.length > 1 and not goes_on:
            return InHistory(match, length, state.match + 1)
        return InHistory(match, length, state.aligned + 1 if state.since_mismatch > 1 else 0)


class InReference(NamedTuple):
    match: int = 0  # in bytes
    length: int = 0
    resume: int = 0  # the end of the last sure match, where the next paragraph or cell is likely to begin


class Reference:
    """Text that the answer is expected to repeat: a caller's prediction, or a page's text layer.

    It is matched as bytes, since markup between its words changes how they fall into tokens.
    """

    def __init__(self, text: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._text, self._tokenizer, self._vocab_size = text, tokenizer, vocab_size
        self._token_at: dict[int, int | None] = {}
        self._bytes_of: dict[str, bytes] = {}

    @cached_property
    def _data(self) -> bytes:
        """Made at the first draft, as a thousand waiting prompts may share one text."""
        return self._text[:_MOST_CHARACTERS].encode(errors="ignore")

    def guesses(self, state: InReference) -> Iterator[Guess]:
        if state.length and (token_id := self._token(state.match)) is not None:
            yield Guess(token_id, "reference", (state.length // 3).bit_length())
        if state.length < _SURE_BYTES and (token_id := self._token(self._word_at(state.resume))) is not None:
            yield Guess(token_id, "resumed", state.resume == 0)

    def after(self, state: InReference, tail: str) -> InReference:
        data, new = self._data, self._bytes(tail[-1])
        if state.length and data.startswith(new, state.match):
            match, length = state.match + len(new), state.length + len(new)
            is_sure = length >= _SURE_BYTES or state.match == state.resume
            if is_sure:
                return InReference(match, length, match)
        elif new.strip() and data.startswith(new, start := self._word_at(state.resume)):
            return InReference(start + len(new), len(new) + 3, start + len(new))
        else:
            match = length = 0
        pattern = b""
        for token in reversed(tail[-4:]):
            if len(pattern := self._bytes(token) + pattern) > length:
                found = data.find(pattern, state.resume)
                if found < 0 and (found := data.rfind(pattern, 0, state.resume + len(pattern))) < 0:
                    break
                match, length = found + len(pattern), len(pattern)
        return InReference(match, length, match if length >= _SURE_BYTES else state.resume)

    def _word_at(self, offset: int) -> int:
        return offset + self._data.startswith(b" ", offset)

    def _bytes(self, token: str) -> bytes:
        if token not in self._bytes_of:
            self._bytes_of[token] = self._tokenizer.bytes_of(ord(token))
        return self._bytes_of[token]

    def _token(self, offset: int) -> int | None:
        """The first token of the text from `offset`."""
        if offset not in self._token_at:
            self._token_at[offset] = None
            window = self._data[offset : offset + _WINDOW_BYTES].decode(errors="ignore")
            ids = self._tokenizer.encode(escape_marks(window))
            pieces = [self._bytes(chr(token_id)) for token_id in ids]
            place = offset + len(window.encode()) - sum(map(len, pieces))  # some tokenizers put a space first
            is_whole = offset + _WINDOW_BYTES >= len(self._data)
            for token_id, piece in zip(ids if is_whole else ids[:-3], pieces, strict=False):
                if place >= offset and token_id < self._vocab_size and self._data.startswith(piece, place):
                    self._token_at[place] = token_id
                place += len(piece)
        return self._token_at[offset]
