"""Tells whether the characters of a text layer are those that the page shows.

A font's map from glyphs to characters may be wrong. Where a font's text is unlike language, the model reads a
line of it to check.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import groupby

from foveal.documents.reading.close_looks import PasteUp
from foveal.documents.reading.model import Model
from foveal.documents.reading.regions import Sheet
from foveal.media.layer.words import UNKNOWN, Font, Line

_MOST_FONTS = 6
_FEWEST_LETTERS = 12  # Fewer could agree or differ by chance.
_FIGURES = re.compile(r"[\d\s.,:%$€£()/+\u2212\u2013\u2014-]+")
_BYTES_A_TOKEN = 2.4  # A wrong map gives under 2, code about 2.7, and English over 4.
_SAMPLE_WIDTH = 1100  # pixels
_SAME = 0.5  # of the characters


def is_text(lines: Sequence[Line]) -> bool:
    """A layer may know none of its characters, or place each on its own."""
    texts = [word.text for line in lines for word in line.words if not word.font.is_math]
    length = sum(map(len, texts))
    is_scattered = (
        len(lines) > 100 and sum(line.text.isalpha() and len(line.text) == 1 for line in lines) > length / 2
    )
    return bool(lines) and not is_scattered and sum(text.count(UNKNOWN) for text in texts) <= length / 3


def is_recoded(read: str, printed: str) -> bool:
    """Whether two texts have words of the same lengths but of other letters, as a wrong map gives."""
    ours, theirs = read.split(), printed.split()
    matcher = SequenceMatcher(
        None, [len(word) for word in ours], [len(word) for word in theirs], autojunk=False
    )
    least = min(4, len(ours), len(theirs))
    pairs = [
        (ours[first + step], theirs[second + step])
        for first, second, count in matcher.get_matching_blocks()
        for step in range(count)
        if count >= least
    ]
    length = sum(len(word) for word, _ in pairs)
    same = sum(a == b for word, other in pairs for a, b in zip(word, other, strict=True))
    return length >= max(_FEWEST_LETTERS, min(len(read), len(printed)) / 3) and same < _SAME * length


async def garbled_fonts(sheet: Sheet, model: Model) -> set[Font]:
    samples = _odd_samples(sheet, model)
    if not samples:
        return set()
    parts = [
        sheet.layer.pixels[line.box.grown(line.size / 5, line.size / 8).slices] for line in samples.values()
    ]
    paste_up = PasteUp(parts, model)
    garbled = set()
    for font, line in samples.items():
        read = await paste_up.read_next("text", 10 + len(line.text), line.text)
        if not _agree(read, line.text) and (is_recoded(read, line.text) or _is_like_language(read, model)):
            garbled.add(font)
    return garbled


def _odd_samples(sheet: Sheet, model: Model) -> dict[Font, Line]:
    """The longest stretch of each font whose text is unlike language."""
    stretches = defaultdict(list)
    for line in sheet.lines:
        for font, words in groupby(line.words, lambda word: word.font):
            near = [word for word in words if abs(word.box.x - line.words[0].box.x) < _SAMPLE_WIDTH]
            if near and line.is_upright and not font.is_math:
                stretches[font].append(Line(near, line.order))
    samples = {}
    for font, lines in sorted(stretches.items(), key=lambda each: -len(each[1])):
        longest = max(lines, key=lambda line: len(_FIGURES.sub("", line.text)))
        is_long = len(_FIGURES.sub("", longest.text)) >= _FEWEST_LETTERS
        # The model cannot check most other scripts, and a wrong map hardly gives them.
        can_check = is_long and _script(longest.text) in ("", "LATIN", "CJK")
        if can_check and not _is_like_language(" ".join(line.text for line in lines[:100]), model):
            samples[font] = longest
    return dict(list(samples.items())[:_MOST_FONTS])


def _is_like_language(text: str, model: Model) -> bool:
    """A tokenizer has learnt the common runs of letters, so it takes a language in few tokens."""
    words = _FIGURES.sub(" ", f" {text}").rstrip().casefold()
    return len(words.replace(" ", "").encode()) > _BYTES_A_TOKEN * model.count_tokens(words)


def _agree(read: str, printed: str) -> bool:
    ours, theirs = ("".join(text.casefold().split()) for text in (read, printed))
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio() > _SAME


def _script(text: str) -> str:
    scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha())
    return scripts.most_common(1)[0][0] if scripts else ""
