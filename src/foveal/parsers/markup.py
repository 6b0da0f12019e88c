"""The formats in which models write pages: Markdown, or DocTags."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from foveal.parsers import doclang, doctags, doctags_elements
from foveal.parsers.elements import Element
from foveal.tokenizer.tokenizer import Tokenizer

_CELLS = ("fcel", "ecel", "lcel", "ucel", "xcel", "ched", "rhed", "nl")
CELL_TAGS = frozenset(f"<{name}{ending}>" for name in _CELLS for ending in ("", "/"))
_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)


@dataclass(frozen=True)
class Markdown:
    """How a model is asked for a page, and how its answer is mended."""

    prompt: str = "Convert this page to Markdown. Write out all of its text, and nothing else."
    keeps_tags: bool = False  # whether special tokens are part of the page
    has_boxes: bool = False  # whether it can lay a page out, for the text layer to fill in
    prompt_tokens: tuple[str, ...] = ()  # the special tokens that name its tasks, which a user may type

    def ways_on(self, text: str) -> list[str]:
        """What may be written after a cut to lead the model out of its loop, the mildest first."""
        return ["\n", "\n\n"]

    def elements(self, text: str) -> list[Element]:
        from foveal.parsers.markdown.elements import elements  # An engine starts without markdown-it.

        fenced = _FENCED.fullmatch(text.strip())
        return elements(fenced[1] if fenced else text)


@dataclass(frozen=True)
class DocTags(Markdown):
    prompt: str = doctags.PROMPT
    keeps_tags: bool = True
    has_boxes: bool = True

    def ways_on(self, text: str) -> list[str]:
        names = doctags.open_elements(text)
        within = {"code": "\n", "otsl": "<nl>"}.get(names[-1]) if names else None
        closings = [doctags.closing(text, names[start:]) for start in reversed(range(len(names)))]
        return [way for way in (within, *closings) if way] or ["\n"]

    def elements(self, text: str) -> list[Element]:
        return doctags_elements.elements(text)


def document_format(own: Markdown | None, tokenizer: Tokenizer) -> Markdown | None:
    """`own` is the family's. A model of any family may have been tuned to write DocTags."""
    return DocTags() if doctags.are_known_to(tokenizer.id_of) else own


def writes_tags(id_of: Callable[[str], object]) -> bool:
    """Whether a vocabulary has DocTags or DocLang. Its answers are of little use without special tokens."""
    return doctags.are_known_to(id_of) or id_of(doclang.OPENING) is not None
