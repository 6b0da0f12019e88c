"""Keeps users' text from spelling control tokens, while it is still tokenised whole with its neighbours.

A break after a token's first character hides the token from the template's markers and from the
tokenizer's search for control tokens. The tokenizer's normaliser, which runs after that search, then
takes the breaks out. The marks are Unicode noncharacters, and are themselves escaped in users' text.
"""

import re
from collections.abc import Collection

_LEAD = "\ufdd0"
_LITERAL_LEAD = _LEAD + "\ufdd1"
_BREAK = _LEAD + "\ufdd2"
SLOT = _LEAD + "\ufdd3"  # stands for all the pads of one unit
END = _LEAD + "\ufdd4"  # where a message that is to be continued ends

UNESCAPES = ((_BREAK, ""), (_LITERAL_LEAD, _LEAD))  # in this order


def escape_marks(text: str) -> str:
    """For raw prompts, whose control tokens are meant."""
    return text.replace(_LEAD, _LITERAL_LEAD)


def unescape(text: str) -> str:
    for escaped, plain in UNESCAPES:
        text = text.replace(escaped, plain)
    return text


class Escaper:
    def __init__(self, reserved: Collection[str]) -> None:
        self._longest = max(map(len, reserved), default=0)
        self._prefixes = {word[:length] for word in reserved for length in range(1, len(word))}
        starts = (f"{re.escape(word[0])}(?={re.escape(word[1:])})" for word in sorted(reserved))
        self._first_characters = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        text = escape_marks(text)
        breaks = {match.end() for match in self._first_characters.finditer(text)}
        # The next part could finish what this one starts, and the template may trim the space between.
        for end in {len(text), len(text.rstrip())}:
            tails = range(max(0, end - self._longest), end)
            breaks.update(start + 1 for start in tails if text[start:end] in self._prefixes)
        cuts = [0, *sorted(breaks), len(text)]
        return _BREAK.join(text[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1))
