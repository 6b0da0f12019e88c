"""Splits text into the words that are compared."""

import itertools
import unicodedata
from collections.abc import Iterable

import regex

_DIGITS = r"(?:\d+|(?<![\w.)])(?=\.\d))(?:[.,]\d+)*"
_WORD = regex.compile(
    rf"""
    \( {_DIGITS} \)  # a loss, in accounts
    | (?: (?<![\w)%-])- )? {_DIGITS}
    | \p{{L}} [\p{{L}}\p{{M}}]*
    | [\p{{Sc}}%±≤≥☒]
    """,
    regex.VERBOSE,
)
_HYPHENATED = regex.compile(r"(\p{L}+)(?:-\s*(\p{L}+))*")


def words_of(text: str) -> list[str]:
    """Runs of letters, numbers with their signs and separators, and symbols that qualify a figure."""
    return _WORD.findall(_folded(text))


def is_number(word: str) -> bool:
    return any(map(str.isdigit, word))


def _folded(text: str) -> str:
    text = regex.sub(r"[⁰¹²³⁴-⁹]+", r" \g<0> ", text)  # or a footnote's mark would join a number
    text = unicodedata.normalize("NFKC", text).casefold()
    text = regex.sub(r"(?<=\p{L})\u00ad\s+", "-", text)
    text = regex.sub(r"[\p{Cf}\N{ARABIC TATWEEL}]", "", text)
    text = regex.sub(r"[\u2010-\u2013\u2212]", "-", text)
    text = regex.sub(r"[☑✓✔]", "☒", text)
    text = regex.sub(r"(?<=\()\s+|\s+(?=\))", "", text)
    return regex.sub(r"([-(])(\p{Sc})\s*(?=\d)", r"\2 \1", text)


class Speller:
    """Splits converted text, whose hyphens may or may not come from the ends of lines.

    The sources do not tell where lines end. So a word of the answer may gain a hyphen, and a compound may
    lose its own. A space without a hyphen is always an error.
    """

    def __init__(self, answer: Iterable[str]) -> None:
        runs = _HYPHENATED.finditer(_folded(" . ".join(answer)))
        compounds = [run.captures(1) + run.captures(2) for run in runs]
        self._words = {word for parts in compounds for word in parts}
        self._pairs = {pair for parts in compounds for pair in itertools.pairwise(parts)}
        self._closed = {a + b: f"{a} {b}" for a, b in self._pairs if a + b not in self._words}

    def words_of(self, text: str) -> list[str]:
        return _WORD.findall(_HYPHENATED.sub(self._mended, _folded(text)))

    def _mended(self, run: regex.Match[str]) -> str:
        parts = [run[1]]
        for part in run.captures(2):
            if parts[-1] + part in self._words and (parts[-1], part) not in self._pairs:
                parts[-1] += part
            else:
                parts.append(part)
        return " ".join(self._closed.get(part, part) for part in parts)
