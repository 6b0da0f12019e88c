"""Writes a document as DocTags. They describe each page as it is printed, so nothing is joined."""

import re
from collections.abc import Sequence
from itertools import groupby

from foveal.documents.blocks import captions_of, plain_text
from foveal.documents.page import ReadPage
from foveal.documents.tables import grid_of
from foveal.documents.writers.lists import number_of
from foveal.parsers.doctags_elements import GRID, KINDS, LISTS
from foveal.parsers.elements import Cell, Element

_OTHERS = r"doctag|inline|group|page_break|loc_\d+|[felux]cel|[cr]hed|srow|nl"
_OWN_TAG = re.compile(rf"<(?=/?(?:{'|'.join([*KINDS, *LISTS, _OTHERS])})>)")


def write(pages: Sequence[ReadPage]) -> str:
    return "<doctag>" + "<page_break>\n".join(map(_page, pages)) + "</doctag>\n"


def _page(page: ReadPage) -> str:
    parts = []
    for is_list, run in groupby(_with_captions(page.elements), lambda pair: pair[0].kind == "list_item"):
        pairs = list(run)
        parts.append(_list([item for item, _ in pairs]) if is_list else "".join(_element(*p) for p in pairs))
    return "".join(parts)


def _with_captions(elements: list[Element]) -> list[tuple[Element, Element | None]]:
    captions = captions_of(elements)
    taken = set(map(id, captions.values()))
    return [(element, captions.get(id(element))) for element in elements if id(element) not in taken]


def _list(items: list[Element]) -> str:
    parts = []
    open_lists: list[str] = []
    for item in items:
        while len(open_lists) > item.level:
            parts.append(f"</{open_lists.pop()}>\n")
        if len(open_lists) < item.level:
            open_lists.append("unordered_list" if number_of(item) is None else "ordered_list")
            parts.append(f"<{open_lists[-1]}>")
        parts.append(_element(item))
    return "".join(parts) + "".join(f"</{name}>\n" for name in reversed(open_lists))


def _element(element: Element, caption: Element | None = None) -> str:
    name: str = element.kind
    content = _text(element.text if element.kind in ("code", "formula") else plain_text(element.spans))
    match element.kind:
        case "heading":
            name = f"section_header_level_{element.level}"
        case "checkbox":
            name = "checkbox_selected" if element.marker else "checkbox_unselected"
        case "list_item":
            content = f"{_text(element.marker)} {content}".lstrip()
        case "code":
            content = f"<_{re.sub(r'[<>_ ]', '', element.language) or 'unknown'}_>{content}"
        case "table":
            name, content = "otsl", _otsl(element.cells)
    box = "".join(f"<loc_{min(max(round(edge * GRID), 0), GRID)}>" for edge in element.box or ())
    inner = _element(caption).rstrip() if caption else ""
    if element.kind == "picture" and content:  # docling-core reads no text within a picture.
        return f"<picture>{box}{inner}</picture>\n<text>{box}{content}</text>\n"
    return f"<{name}>{box}{content}{inner}</{name}>\n"


def _otsl(cells: list[Cell]) -> str:
    parts = []
    for row, places in enumerate(grid_of(cells)):
        for column, cell in enumerate(places):
            if cell and (row, column) != (cell.row, cell.column):
                parts.append("<lcel>" if row == cell.row else "<ucel>" if column == cell.column else "<xcel>")
            elif cell and cell.text:
                parts.append(("<ched>" if cell.is_header else "<fcel>") + _text(plain_text(cell.spans)))
            else:
                parts.append("<ecel>")
        parts.append("<nl>")
    return "".join(parts)


def _text(text: str) -> str:
    """DocTags have no escapes, so a space keeps text from spelling one of them."""
    return _OWN_TAG.sub("< ", text)
