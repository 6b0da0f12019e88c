"""The elements of a page, whichever markup a model wrote them in."""

from dataclasses import dataclass, field
from typing import Literal

from foveal.utils.boxes import Box as Box

Kind = Literal[
    "title",
    "heading",
    "text",
    "list_item",
    "checkbox",
    "caption",
    "footnote",
    "page_header",
    "page_footer",
    "code",
    "formula",
    "table",
    "picture",
]


@dataclass(frozen=True)
class Span:
    """Text in one style. It is never markup, but for the LaTeX of a span that `is_math`."""

    text: str
    is_bold: bool = False
    is_italic: bool = False
    is_struck: bool = False
    is_math: bool = False
    script: Literal["super", "sub"] | None = None
    link: str | None = None


@dataclass
class Cell:
    row: int
    column: int
    spans: list[Span] = field(default_factory=list)
    row_span: int = 1
    column_span: int = 1
    is_header: bool = False

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


@dataclass
class Element:
    kind: Kind
    box: Box | None = None
    """In shares of the upright page's width and height."""
    spans: list[Span] = field(default_factory=list)
    """A formula has one span of LaTeX, and a picture has the words that are printed within it."""
    cells: list[Cell] = field(default_factory=list)
    source: Literal["layer", "model"] = "model"
    """Where its characters came from."""
    level: int = 1
    """Of a heading or a list item, as the model wrote it."""
    marker: str = ""
    """A list item's bullet or number as it is printed, or "x" for a ticked checkbox. It is not in `spans`."""
    language: str = ""
    """Of code."""
    font_size: float | None = None
    """In points, if its text is from the layer."""

    @property
    def text(self) -> str:
        return " ".join(cell.text for cell in self.cells) or "".join(span.text for span in self.spans)
