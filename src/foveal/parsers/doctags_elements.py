"""Reads a page of DocTags as elements. Only DocTags' own tags, in their own places, count as tags."""

import re
from dataclasses import dataclass
from itertools import pairwise

from foveal.parsers.elements import Box, Cell, Element, Kind, Span

GRID = 500  # A box's numbers count in these parts of the page.
KINDS: dict[str, Kind] = {
    "title": "title",
    **{f"section_header_level_{level}": "heading" for level in range(7)},
    "text": "text",
    "paragraph": "text",
    "reference": "text",
    "references": "text",
    "form": "text",
    "key_value_region": "text",
    "smiles": "text",
    "list_item": "list_item",
    "checkbox_selected": "checkbox",
    "checkbox_unselected": "checkbox",
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "page_header",
    "page_footer": "page_footer",
    "code": "code",
    "formula": "formula",
    "otsl": "table",
    "document_index": "table",
    "picture": "picture",
    "chart": "picture",
}
LISTS = ("unordered_list", "ordered_list")
_GROUPS = ("doctag", "inline", "group", "page_break", *LISTS)
_TAG = re.compile(r"<(?P<slash>/?)(?P<name>[a-z_]{1,24}\d{0,3})>(?P<box>(?:<loc_\d{1,3}>)*)")
_FIELD = re.compile(r"(?:key|value|link)_\d+|loc_\d+")
_CELL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|ched|rhed|srow|nl)>")
_LANGUAGE = re.compile(r"<_([^<>\s]{1,24})_>")
_MATH = re.compile(r"\$(?=\S)([^$\n]*[\\^_{][^$\n]*)(?<=\S)\$")
_SCRIPT = re.compile(r"([\^_])\{([^\\{}^_]*)\}")
_MARKER = re.compile(r"(?:[·•◦▪■□●○‣∙*\u2013-]|\(?(?:\d{1,3}|[a-zA-Z]|[ivxIVX]{1,5})[.)])(?=\s)")


@dataclass
class _Open:
    name: str
    element: Element
    content: str = ""


def elements(text: str) -> list[Element]:
    """An element that is left open ends where the next begins, and text outside any is a paragraph."""
    found: list[_Open] = []
    stack: list[_Open] = []
    lists: list[str] = []
    position = 0

    def add(content: str) -> None:
        if not stack and content.strip():
            found.append(_Open("text", Element("text")))
            stack.append(found[-1])
        if stack:
            stack[-1].content += content

    for tag in _TAG.finditer(text):
        add(text[position : tag.start()])
        position = tag.end()
        name, names = tag["name"], [each.name for each in stack]
        holds_text = bool(stack) and stack[-1].element.kind not in ("picture", "table")
        if name in _GROUPS:
            stack.clear()
            if name in LISTS:
                lists[:] = lists[:-1] if tag["slash"] else [*lists, name]
        elif name in KINDS and tag["slash"] and name in names:
            del stack[names.index(name) :]
        elif name in KINDS and not tag["slash"] and (tag["box"] or not holds_text):
            if holds_text or name not in ("caption", "footnote"):
                stack.clear()
            found.append(_Open(name, _empty(name, tag["box"], len(lists))))
            stack.append(found[-1])
        elif _FIELD.fullmatch(name):
            add(" ")
        elif stack and stack[-1].element.kind == "picture":
            add(" ")  # It is the picture's class, or a cell of a chart's data.
        elif stack or name not in KINDS:
            add(tag[0].removesuffix(tag["box"]))
    add(re.sub(r"<(?:loc_?\d*)?$", "", text[position:]))
    filled = [_filled(each) for each in found]
    # After a loop is cut, the model may write the same element again, in the same place.
    return filled[:1] + [each for before, each in pairwise(filled) if each != before or not each.box]


def box_of(tags: str) -> Box | None:
    numbers = [min(int(number), GRID) / GRID for number in re.findall(r"\d+", tags)]
    if len(numbers) != 4:
        return None
    left, right = sorted(numbers[0::2])
    top, bottom = sorted(numbers[1::2])
    return Box(left, top, right, bottom)


def spans_of(text: str) -> list[Span]:
    """The model writes scripts and inline mathematics as LaTeX between dollar signs."""
    spans = []
    for place, part in enumerate(_MATH.split(text)):
        if place % 2 and (script := _SCRIPT.fullmatch(part)):
            spans.append(Span(script[2], script="super" if script[1] == "^" else "sub"))
        elif part:
            spans.append(Span(part, is_math=bool(place % 2)))
    return spans


def aligned(latex: str) -> str:
    """The model writes the rows of a formula without the environment that they need."""
    outer = re.sub(r"\\begin.*\\end|\\substack.*|\\&", "", latex, flags=re.DOTALL)
    return rf"\begin{{aligned}} {latex} \end{{aligned}}" if "&" in outer or "\\\\" in outer else latex


def split_marker(text: str) -> tuple[str, str]:
    """A list item's bullet or number, and the rest."""
    marker = _MARKER.match(text)
    return (marker[0], text[marker.end() :].lstrip()) if marker else ("", text)


def cells_of(otsl: str) -> list[Cell]:
    """In OTSL, a cell that is merged with the one to its left or above it has a tag of its own."""
    cells: list[Cell] = []
    owners: dict[tuple[int, int], Cell] = {}
    row = column = 0
    parts = _CELL.split(otsl)
    for name, content in zip(parts[1::2], parts[2::2], strict=True):
        if name == "nl":
            row, column = row + bool(column), 0
            if not content.strip():
                continue
        is_merged = name in ("lcel", "ucel", "xcel") and not content.strip()
        neighbour = (row, column - 1) if name == "lcel" else (row - 1, column)
        owner = owners.get(neighbour) if is_merged else None
        if owner and name == "lcel" and owner.row == row:
            owner.column_span = column - owner.column + 1
        elif owner and name != "lcel" and owner.column == column:
            owner.row_span = row - owner.row + 1
        elif not _is_covered(owners.get((row - 1, column)), row):
            owner = Cell(row, column, spans_of(content.strip()), is_header=name == "ched")
            cells.append(owner)
        else:
            owner = owners[row - 1, column]
            owner.spans += spans_of(f" {content.strip()}".rstrip())
        owners[row, column] = owner
        column += 1
    return cells


def _is_covered(above: Cell | None, row: int) -> bool:
    return above is not None and above.row + above.row_span > row


def _empty(name: str, box: str, depth: int) -> Element:
    element = Element(KINDS[name], box_of(box))
    if element.kind == "heading":
        element.level = max(1, int(name[-1]))
    elif element.kind == "list_item":
        element.level = max(1, depth)
    elif name == "checkbox_selected":
        element.marker = "x"
    return element


def _filled(found: _Open) -> Element:
    element, content = found.element, found.content.strip()
    if element.kind == "table":
        element.cells = cells_of(content if _CELL.match(content) or not content else f"<fcel>{content}")
    elif element.kind == "code":
        language = _LANGUAGE.match(content)
        element.language = language[1] if language and language[1] != "unknown" else ""
        element.spans = [Span(content[language.end() :].strip("\n") if language else content)]
    elif element.kind == "formula":
        element.spans = [Span(aligned(content), is_math=True)]
    else:
        if element.kind == "list_item":
            element.marker, content = split_marker(content)
        element.spans = spans_of(" ".join(content.split()))
    return element
