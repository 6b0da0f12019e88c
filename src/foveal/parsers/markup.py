"""Mends the markup of an answer that was cut: DocTags, or Markdown."""

import re

from foveal.parsers import doctags

CELL_TAGS = frozenset(f"<{name}>" for name in ("fcel", "ecel", "lcel", "ucel", "xcel", "ched", "rhed", "nl"))
_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)


class Markdown:
    prompt = "Convert this page to Markdown. Write out all of its text, and nothing else."

    def ways_on(self, text: str) -> list[str]:
        """What may be written after a cut to lead the model out of its loop, the mildest first."""
        return ["\n", "\n\n"]

    def finished(self, text: str, addition: str = "") -> str:
        """With all that is open closed, and any addition as a paragraph."""
        text = fenced[1] if (fenced := _FENCED.fullmatch(text.strip())) else text
        fence = "\n```" * (len(re.findall(r"^```", text, re.MULTILINE)) % 2)
        return f"{text.strip()}{fence}\n\n{addition}".strip()

    def plain(self, text: str) -> str:
        return text


class DocTags(Markdown):
    prompt = doctags.PROMPT

    def ways_on(self, text: str) -> list[str]:
        names = doctags.open_elements(text)
        within = {"code": "\n", "otsl": "<nl>"}.get(names[-1]) if names else None
        closings = [doctags.closing(text, names[start:]) for start in reversed(range(len(names)))]
        return [way for way in (within, *closings) if way] or ["\n"]

    def finished(self, text: str, addition: str = "") -> str:
        return doctags.finished(text, addition)

    def plain(self, text: str) -> str:
        return doctags.plain(text)
