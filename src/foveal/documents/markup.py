"""Mends the markup of an answer that was cut: DocTags, or Markdown."""

import re

TAG = re.compile(r"</?[A-Za-z_][\w+#]{0,40}>")
CELL_TAGS = frozenset(f"<{name}>" for name in ("fcel", "ecel", "lcel", "ucel", "xcel", "ched", "rhed", "nl"))
_ELEMENT = re.compile(
    r"<(/?)(doctag|text|title|caption|footnote|formula|code|list_item|(?:un)?ordered_list|otsl|picture|chart"
    r"|page_header|page_footer|section_header_level_\d|checkbox_(?:un)?selected|key_value_region|inline)>"
)
_EMPTY = re.compile(r"<(text|code)>(?:<loc_\d+>|<_\w+_>|\s)*</\1>\n?")
_TWICE = re.compile(r"^(<\w+><loc_.*\n)\1+", re.MULTILINE)  # the model may write it again after a cut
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
    prompt = "Convert this page to docling."

    def ways_on(self, text: str) -> list[str]:
        names = _open_elements(text)
        within = {"code": "\n", "otsl": "<nl>"}.get(names[-1]) if names else None
        closings = [_closing(text, names[start:]) for start in reversed(range(len(names)))]
        return [way for way in (within, *closings) if way] or ["\n"]

    def finished(self, text: str, addition: str = "") -> str:
        """docling-core would drop the text of an element that is left open."""
        body = re.sub(r"</?doctag>|<(?:loc_?\d*)?$", "", text.lstrip())
        addition = re.sub("<(?=[A-Za-z/])", "< ", addition)  # or it would be taken for a tag
        paragraph = f"<text>{addition}</text>\n" if addition else ""
        body += _closing(body, _open_elements(body))
        body = _TWICE.sub(r"\1", body)
        if paragraph and (empty := _EMPTY.search(body)):  # the model saw text there, and gave up on it
            return f"<doctag>{body[: empty.start()]}{paragraph}{body[empty.end() :]}</doctag>"
        return f"<doctag>{body}{paragraph}</doctag>"

    def plain(self, text: str) -> str:
        return " ".join(TAG.sub(" ", text).split())


def _open_elements(text: str) -> list[str]:
    """Within the page, the outermost first."""
    names: list[str] = []
    for slash, name in _ELEMENT.findall(text):
        if name in names:  # no element holds one of its own kind, once docling-core has read it
            del names[names.index(name) :]
        if not slash and name != "doctag":
            names.append(name)
    return names


def _closing(text: str, names: list[str]) -> str:
    ends_row = names[-1:] == ["otsl"] and not text.endswith(("<nl>", "</caption>", "</footnote>"))
    return "<nl>" * ends_row + "".join(f"</{name}>\n" for name in reversed(names))
