"""Writes a document as GitHub's Markdown, with mathematics between dollar signs."""

import re
from dataclasses import replace

from foveal.documents.blocks import LIST_KINDS, Block, Flow, PictureAddress, as_url
from foveal.documents.page import ReadPage
from foveal.documents.tables import grid_of, header_height, is_bold, is_repeatable
from foveal.documents.writers.lists import label_of, number_of, runs_of
from foveal.documents.writers.markdown_text import formula, inline, page_comment, paragraph
from foveal.parsers.elements import Cell, Span


def write(flow: Flow, picture: PictureAddress) -> str:
    parts = []
    for run in runs_of(flow):
        if isinstance(run[0], ReadPage):
            parts.append(page_comment(run[0].number))
        elif run[0].element.kind in LIST_KINDS:
            parts.append(_list(run))
        else:
            parts.append(_block(run[0], picture))
    return "\n\n".join(parts) + "\n"


def _block(block: Block, picture: PictureAddress) -> str:
    element = block.element
    match element.kind:
        case "title" | "heading":
            level = 1 if element.kind == "title" else element.level + 1
            text = inline([replace(span, is_bold=False) for span in element.spans])
            return "#" * level + " " + re.sub(r"(?<!\S)#+$", r"\\\g<0>", text)
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", element.text))])
            language = re.sub(r"[^\w+#.-]", "", element.language).lower()
            return f"{fence}{language}\n{element.text.rstrip()}\n{fence}"
        case "formula":
            return f"$${formula(element.text)}$$"
        case "table":
            return _table(block)
        case "picture":
            address = picture(block.page, element)
            image = f"![Image]({as_url(address)})" if address else "<!-- picture -->"
            return f"{image}\n\n{paragraph(element.spans)}".rstrip()
        case _:
            return paragraph(element.spans)


def _list(run: Flow) -> str:
    lines: list[str] = []
    indents = [0]  # of the items at each level that is open
    for block in run:
        if isinstance(block, ReadPage):
            lines.append(" " * indents[-1] + page_comment(block.number))
            continue
        item = block.element
        number = number_of(item)
        level = min(item.level, len(indents))
        if lines and level == len(indents) and number not in (None, 1):
            lines.append("")  # Only a list that begins with 1 may interrupt a paragraph.
        marker = "- " if number is None else f"{number}{')' if item.marker.endswith(')') else '.'} "
        box = ("[x] " if item.marker else "[ ] ") if item.kind == "checkbox" else ""
        text = paragraph([Span(label_of(item)), *item.spans])
        lines.append(f"{' ' * indents[level - 1]}{marker}{box}{text}".rstrip())
        indents[level:] = [indents[level - 1] + len(marker)]
    return "\n".join(lines)


def _table(block: Block) -> str:
    """A pipe table cannot merge cells, so a merged cell's text stands in each of its rows and columns."""
    cells = block.element.cells
    grid = grid_of(cells)
    width = len(grid[0])
    texts = {id(cell): _cell(cell) for cell in cells}
    # A cell that is alone in its row is a remark or a title, and no value of each column.
    is_alone = [len({id(cell) for cell in row if cell and texts[id(cell)]}) == 1 for row in grid]

    def text_at(cell: Cell | None, row: int, column: int) -> str:
        if cell is None:
            return ""
        is_first = (row, column) == (cell.row, cell.column)
        is_remark = is_alone[row] and column != cell.column and not cell.is_header
        is_heading_above = cell.is_header and row != cell.row
        is_repeated = cell.column_span < width and is_repeatable(cell) and not (is_remark or is_heading_above)
        return texts[id(cell)] if is_first or is_repeated else ""

    lines = [
        _row([text_at(cell, row, column) for column, cell in enumerate(each)])
        for row, each in enumerate(grid)
    ]
    has_header = header_height(cells) > 0
    header = lines[0] if has_header else _row([""] * width)
    for row, number in block.page_starts.items():
        # Renderers ignore what follows a row's last cell, but only below the header.
        lines[max(row - 1, has_header)] += f" {page_comment(number)}"
    return "\n".join([header, _row(["---"] * width), *lines[has_header:]])


def _cell(cell: Cell) -> str:
    is_plain = cell.is_header and cell.row == 0 and is_bold([cell])
    spans = [replace(span, is_bold=False) for span in cell.spans] if is_plain else cell.spans
    return inline(spans).replace("|", "\\|")


def _row(texts: list[str]) -> str:
    return "|" + "".join(f" {text} |" if text else " |" for text in texts or [""])
