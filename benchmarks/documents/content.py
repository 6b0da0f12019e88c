"""What a page says, read from HTML. Both the answers and the converted pages are brought to this form."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

import lxml.html
from lxml.html import HtmlElement

Kind = Literal["body", "formula", "table", "running", "picture", "aside"]

_KINDS: dict[str, Kind] = {
    "math": "formula",
    "table": "table",
    "header": "running",
    "footer": "running",
    "svg": "picture",
    "aside": "aside",
}
# Every other element parts the words before it from those within it.
_WITHIN_WORDS = {"a", "b", "code", "del", "em", "i", "s", "strong", "u"}


@dataclass
class Passage:
    kind: Kind
    """Only the body has one right order. An aside, such as a footnote or an address, may stand anywhere."""
    text: str


@dataclass
class Cell:
    row: int
    column: int
    row_span: int
    column_span: int
    text: str

    @property
    def slots(self) -> list[tuple[int, int]]:
        rows = range(self.row, self.row + self.row_span)
        return list(itertools.product(rows, range(self.column, self.column + self.column_span)))


@dataclass
class Content:
    passages: list[Passage] = field(default_factory=list)
    """All that is visible, in reading order."""
    tables: list[list[Cell]] = field(default_factory=list)


def read_html(html: str) -> Content:
    root = lxml.html.document_fromstring(f"<body>{html}")
    for hidden in root.xpath("//body//style | //body//comment()"):
        hidden.drop_tree()
    for numbered in root.iter("ol"):
        _write_numbers(numbered)
    runs = itertools.groupby(_pieces(root, "body"), key=lambda piece: piece.kind)
    passages = [Passage(kind, "".join(piece.text for piece in run).strip()) for kind, run in runs]
    return Content([each for each in passages if each.text], [_cells(each) for each in root.iter("table")])


def _write_numbers(numbered: HtmlElement) -> None:
    """A list's numbers are visible words, though no element holds them."""
    for place, item in enumerate(numbered.findall("li"), int(numbered.get("start", 1))):
        number = int(item.get("value", place))
        marker = chr(ord("a") + number - 1) if numbered.get("type") == "a" else number
        item.text = f"{marker}. {item.text or ''}"


def _pieces(element: HtmlElement, outer: Kind) -> list[Passage]:
    kind = _KINDS.get(element.tag, outer)
    edge = [] if element.tag in _WITHIN_WORDS else [Passage(kind, " ")]
    pieces = [Passage(kind, element.text or element.get("alt", ""))]
    for child in element:
        pieces += _pieces(child, kind)
        pieces.append(Passage(kind, child.tail or ""))
    return edge + pieces + edge


def _cells(table: HtmlElement) -> list[Cell]:
    cells, taken = [], set[tuple[int, int]]()
    for row, line in enumerate(table.xpath("tr | */tr")):
        for element in line.xpath("td | th"):
            column = next(column for column in itertools.count() if (row, column) not in taken)
            text = "".join(piece.text for piece in _pieces(element, "table")).strip()
            cell = Cell(row, column, int(element.get("rowspan", 1)), int(element.get("colspan", 1)), text)
            taken.update(cell.slots)
            cells.append(cell)
    return cells
