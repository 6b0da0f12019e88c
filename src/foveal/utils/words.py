"""Compares texts by their words."""

import re
import unicodedata
from collections import Counter
from itertools import groupby

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_PHRASE = 3  # words


def missing_passages(text: str, source: str) -> str:
    """Those of the source that the text lacks, in whatever order it has the others."""
    source = "".join(c for c in unicodedata.normalize("NFKC", source) if c.isprintable() or c.isspace())
    found, read = list(_WORD.finditer(source)), words(text)
    printed = [word[0].casefold() for word in found]
    phrases, lacking = Counter(_phrases(read)), Counter(printed) - Counter(read)
    is_read = [False] * len(printed)
    for start, phrase in enumerate(_phrases(printed)):
        if phrases[phrase]:
            phrases[phrase] -= 1
            is_read[start : start + _PHRASE] = [True] * _PHRASE
    starts = [0, *(word.start() for word in found[1:]), len(source)]
    passages = []
    for was_read, group in groupby(range(len(printed)), is_read.__getitem__):
        places = list(group)
        if not was_read and any(printed[place] in lacking for place in places):
            passages.append(source[starts[places[0]] : starts[places[-1] + 1]].strip())
    return " ".join(passages)


def words(text: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(unicodedata.normalize("NFKC", text))]


def _phrases(words: list[str]) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
