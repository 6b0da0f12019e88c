"""Writes a document as the JSON of a DoclingDocument. It needs the `documents` extra."""

import json
import math
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from docling_core.types.doc.base import BoundingBox, Size
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.common.formatting import Formatting
from docling_core.types.doc.common.reference import ImageRef, ProvenanceItem
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.items.node import DocItem, FloatingItem, NodeItem
from docling_core.types.doc.items.table.table_data import TableCell, TableData
from docling_core.types.doc.labels import CodeLanguageLabel, DocItemLabel

from foveal.documents.blocks import (
    MARGIN_KINDS,
    Block,
    Flow,
    Join,
    PictureAddress,
    as_url,
    captions_of,
    plain_text,
    printable,
)
from foveal.documents.page import ReadPage
from foveal.documents.tables import is_repeatable, is_sparse, size_of
from foveal.documents.writers.lists import label_of, number_of
from foveal.parsers.elements import Box, Cell, Element

_LARGEST_GRID = 1_000_000  # docling-core refuses a table of more places.
_LANGUAGES = {language.value.casefold(): language for language in CodeLanguageLabel}


def write(flow: Flow, name: str, picture: PictureAddress) -> str:
    document = DoclingDocument(name=printable(name))
    blocks = [block for block in flow if isinstance(block, Block)]
    for each in flow:
        for page in [each] if isinstance(each, ReadPage) else [page for page, _ in each.parts]:
            document.add_page(page.number, Size(width=page.width, height=page.height))
    items: dict[int, DocItem] = {}
    open_items: list[tuple[NodeItem, NodeItem]] = []  # a list and its last item, for each level
    for block in blocks:
        if block.element.kind == "list_item":
            item = _add_list_item(document, block, open_items)
        else:
            item = _add(document, block, picture)
            if block.element.kind not in MARGIN_KINDS:
                open_items.clear()
        item.prov = _provenance(block)
        items[id(block.element)] = item
    for owner, caption in captions_of([block.element for block in blocks]).items():
        if isinstance(floating := items[owner], FloatingItem):
            floating.captions.append(items[id(caption)].get_ref())
    # `grid` only repeats the cells, once for each place that they cover.
    tables = [block.element.cells for block in blocks if block.element.cells and _fits(block.element)]
    too_large: dict[int, Any] = {
        place: {"data": {"grid"}}
        for place, cells in enumerate(tables)
        if is_sparse(cells) or not all(map(is_repeatable, cells))
    }
    stored = document.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"tables": too_large})
    for image in (each["image"] for each in stored["pictures"] if "image" in each):
        if ":" in image["uri"] and not image["uri"].startswith(("data:", "http:", "https:")):
            image["uri"] = f"./{image['uri']}"  # Otherwise "Re: offer" would be read back as a URL.
    # In an item's `meta`, docling-core would export this as text. It ignores a key of our own.
    stored["foveal"] = {
        "sources": {items[id(block.element)].self_ref: block.element.source for block in blocks}
    }
    return json.dumps(stored, ensure_ascii=False, indent=2) + "\n"


def _fits(table: Element) -> bool:
    return math.prod(size_of(table.cells)) <= _LARGEST_GRID


def _add(document: DoclingDocument, block: Block, picture: PictureAddress) -> DocItem:
    element = block.element
    item: DocItem
    match element.kind:
        case "table" if not _fits(element):
            by_row = groupby(element.cells, attrgetter("row"))
            lines = (" | ".join(cell.text for cell in row) for _, row in by_row)
            item = document.add_text(DocItemLabel.TEXT, "\n".join(lines))
        case "table":
            rows, columns = size_of(element.cells)
            cells = [_cell(cell) for cell in element.cells]
            item = document.add_table(TableData(table_cells=cells, num_rows=rows, num_cols=columns))
        case "picture":
            item = document.add_picture(image=_image(block, picture(block.page, element)))
            if element.spans:
                text = plain_text(element.spans)
                document.add_text(DocItemLabel.TEXT, text, prov=_provenance(block)[0], parent=item)
        case "code":
            item = document.add_code(element.text, _LANGUAGES.get(element.language.casefold()))
        case "formula":
            item = document.add_formula(element.text)
        case "heading":
            item = document.add_heading(_own_text(element), element.text, element.level)
            _with_runs(document, item, block)
        case _:
            layer = ContentLayer.FURNITURE if element.kind in MARGIN_KINDS else ContentLayer.BODY
            item = document.add_text(_label(element), _own_text(element), element.text, content_layer=layer)
            _with_runs(document, item, block)
    return item


def _label(element: Element) -> DocItemLabel:
    if element.kind == "checkbox":
        return DocItemLabel.CHECKBOX_SELECTED if element.marker else DocItemLabel.CHECKBOX_UNSELECTED
    return DocItemLabel(element.kind)


def _add_list_item(
    document: DoclingDocument, block: Block, open_items: list[tuple[NodeItem, NodeItem]]
) -> DocItem:
    element = block.element
    depth = min(element.level - 1, len(open_items))
    if depth < len(open_items):
        group = open_items[depth][0]
    else:
        group = document.add_list_group(parent=open_items[-1][1] if open_items else None)
    is_numbered = number_of(element) is not None or bool(label_of(element))
    marker = element.marker if is_numbered else None
    item = document.add_list_item(_own_text(element), is_numbered, marker, element.text, parent=group)
    open_items[depth:] = [(group, item)]
    return _with_runs(document, item, block)


def _has_runs(element: Element) -> bool:
    """The schema styles whole items. Text is divided only for what would otherwise be lost."""
    return any(span.link or span.is_struck for span in element.spans)


def _own_text(element: Element) -> str:
    return "" if _has_runs(element) else plain_text(element.spans)


def _with_runs(document: DoclingDocument, item: DocItem, block: Block) -> DocItem:
    if _has_runs(block.element):
        group = document.add_inline_group(parent=item, content_layer=item.content_layer)
        place = _provenance(block)[0]
        for (link, is_struck), run in groupby(block.element.spans, lambda span: (span.link, span.is_struck)):
            text = plain_text([replace(span, is_struck=False) for span in run])
            address: Any = link and as_url(link)  # pydantic parses it
            document.add_text(
                DocItemLabel.TEXT,
                text,
                prov=place.model_copy(update={"charspan": (0, len(text))}),
                parent=group,
                content_layer=item.content_layer,
                formatting=Formatting(strikethrough=True) if is_struck else None,
                hyperlink=address,
            )
    return item


def _provenance(block: Block) -> list[ProvenanceItem]:
    """An element without a box is given the whole page."""
    spans = block.element.spans
    ends = [len(plain_text(spans[:place])) for place, span in enumerate(spans) if isinstance(span, Join)]
    whole = len(block.element.text if block.element.kind == "formula" else plain_text(spans))
    edges = [0, *ends, *[whole] * (len(block.parts) - len(ends))]
    return [
        ProvenanceItem(
            page_no=page.number, bbox=_box(page, element), charspan=(edges[place], edges[place + 1])
        )
        for place, (page, element) in enumerate(block.parts)
    ]


def _box(page: ReadPage, element: Element) -> BoundingBox:
    box = Box(*(min(max(edge, 0), 1) for edge in element.box or (0, 0, 1, 1)))
    return BoundingBox(
        l=round(box.left * page.width, 2),
        t=round(box.top * page.height, 2),
        r=round(box.right * page.width, 2),
        b=round(box.bottom * page.height, 2),
    )


def _image(block: Block, address: str | None) -> ImageRef | None:
    if not address:
        return None
    box = _box(block.page, block.element)
    size = Size(width=round(box.width), height=round(box.height))
    kind = address[5:].partition(";")[0] if address.startswith("data:") else "image/png"
    uri: Any = address if urlsplit(address).scheme else Path(unquote(address))
    return ImageRef(mimetype=kind, dpi=72, size=size, uri=uri)


def _cell(cell: Cell) -> TableCell:
    return TableCell(
        text=plain_text(cell.spans),
        row_span=cell.row_span,
        col_span=cell.column_span,
        start_row_offset_idx=cell.row,
        end_row_offset_idx=cell.row + cell.row_span,
        start_col_offset_idx=cell.column,
        end_col_offset_idx=cell.column + cell.column_span,
        column_header=cell.is_header,
    )
