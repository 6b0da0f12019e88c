"""Compares texts by their words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_PHRASE = 3  # words


def missing_passages(text: str, paragraphs: Sequence[str]) -> list[str]:
    """For each paragraph, what the text lacks of it. One or two words that differ were only misread."""
    read = words(text)
    phrases = Counter(_phrases(read))
    lacking = Counter(word for paragraph in paragraphs for word in words(paragraph)) - Counter(read)
    missing = []
    for paragraph in paragraphs:
        found = list(_WORD.finditer(paragraph))
        printed = [_folded(word[0]) for word in found]
        is_read = [word not in lacking and len(printed) < _PHRASE for word in printed]
        for start, phrase in enumerate(_phrases(printed)):
            if phrases[phrase]:
                phrases[phrase] -= 1
                is_read[start : start + _PHRASE] = [True] * _PHRASE
        starts = [0, *(word.start() for word in found[1:]), len(paragraph)]
        passages = []
        for was_read, group in groupby(range(len(printed)), is_read.__getitem__):
            places = list(group)
            count = sum(printed[place] in lacking for place in places)
            if not was_read and count >= max(min(_PHRASE, len(printed)), len(places) / 2):
                passages.append(paragraph[starts[places[0]] : starts[places[-1] + 1]].strip())
        missing.append(" ".join(passages))
    return missing


def share_within(text: str, other: str) -> float:
    """Of the text's words. One that it has twice must be there twice."""
    own = Counter(words(text))
    return (own & Counter(words(other))).total() / own.total() if own else 0


def words(text: str) -> list[str]:
    return [_folded(word) for word in _WORD.findall(text)]


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _phrases(words: list[str]) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
