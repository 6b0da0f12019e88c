"""DocTags, the markup in which a document model writes a page, and how to mend a page that was cut."""

import re
from collections.abc import Callable

from foveal.parsers.doctags_elements import GRID
from foveal.utils.boxes import Box

PROMPT = "Convert this page to docling."
FORMULA_PROMPT = "Convert formula to LaTeX."
OPENING = "<doctag>"
TAG = re.compile(r"</?[A-Za-z_][\w+#]{0,40}>")
_ELEMENT = re.compile(
    r"<(/?)(doctag|text|title|caption|footnote|formula|code|list_item|(?:un)?ordered_list|otsl|picture|chart"
    r"|page_header|page_footer|section_header_level_\d|checkbox_(?:un)?selected|key_value_region|inline)>"
)


def head(tag: str, box: Box) -> str:
    """The start of an element, whose box is in shares of the picture."""
    return f"<{tag}>" + "".join(f"<loc_{min(max(round(share * GRID), 0), GRID - 1)}>" for share in box)


def are_known_to(id_of: Callable[[str], object]) -> bool:
    """Whether a vocabulary has them. Such a model's answer is of little use without its special tokens."""
    return id_of(OPENING) is not None


def open_elements(text: str) -> list[str]:
    """Within the page, the outermost first."""
    names: list[str] = []
    for slash, name in _ELEMENT.findall(text):
        if name in names:  # no element holds one of its own kind
            del names[names.index(name) :]
        if not slash and name != "doctag":
            names.append(name)
    return names


def closing(text: str, names: list[str]) -> str:
    ends_row = names[-1:] == ["otsl"] and not text.endswith(("<nl>", "</caption>", "</footnote>"))
    return "<nl>" * ends_row + "".join(f"</{name}>\n" for name in reversed(names))
