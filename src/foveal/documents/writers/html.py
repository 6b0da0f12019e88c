"""Writes a document as one page of HTML, which has no script and loads nothing but its pictures."""

from collections.abc import Sequence
from html import escape

from foveal.documents.blocks import LIST_KINDS, Block, Flow, Join, PictureAddress, as_url, printable
from foveal.documents.page import ReadPage
from foveal.documents.tables import grid_of
from foveal.documents.writers.lists import label_of, number_of, runs_of
from foveal.documents.writers.markdown_text import page_comment
from foveal.documents.writers.mathml import mathml
from foveal.parsers.elements import Cell, Span

_PAGE = """<!DOCTYPE html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font-family: sans-serif; line-height: 1.5; max-width: 50em; margin: 2em auto; padding: 0 1em; }}
table {{ border-collapse: collapse; margin: 1em 0; }}
td, th {{ border: 1px solid #aaa; padding: 0.2em 0.5em; }}
img {{ max-width: 100%; }}
pre {{ overflow-x: auto; }}
.labelled, .checkbox {{ list-style: none; }}
.caption, .footnote, .page_header, .page_footer {{ font-size: smaller; }}
</style>
</head>
<body>
{body}
</body>
</html>
"""


def write(flow: Flow, name: str, picture: PictureAddress) -> str:
    parts = []
    for run in runs_of(flow):
        if isinstance(run[0], ReadPage):
            parts.append(page_comment(run[0].number))
        elif run[0].element.kind in LIST_KINDS:
            parts.append(_list(run))
        else:
            parts.append(_block(run[0], picture))
    return _PAGE.format(title=escape(printable(name)), body="\n".join(parts))


def _block(block: Block, picture: PictureAddress) -> str:
    element = block.element
    match element.kind:
        case "title" | "heading":
            level = 1 if element.kind == "title" else element.level + 1
            return f'<h{level} dir="auto">{_inline(element.spans)}</h{level}>'
        case "code":
            return f"<pre><code>{escape(element.text, quote=False)}</code></pre>"
        case "formula":
            return mathml(element.text, "block")
        case "table":
            return _table(block)
        case "picture":
            address = picture(block.page, element)
            image = f'<img src="{escape(as_url(address))}" alt="Picture">' if address else ""
            words = f'<p dir="auto">{_inline(element.spans)}</p>' if element.spans else ""
            return f"<figure>{image}{words}</figure>"
        case "text":
            return f'<p dir="auto">{_inline(element.spans)}</p>'
        case kind:
            return f'<p class="{kind}" dir="auto">{_inline(element.spans)}</p>'


def _list(run: Flow) -> str:
    parts = []
    open_lists: list[str] = []
    for block in run:
        if isinstance(block, ReadPage):
            parts.append(page_comment(block.number))
            continue
        item = block.element
        number = number_of(item)
        tag = "ul" if number is None else "ol"
        level = min(item.level, len(open_lists) + 1)
        while len(open_lists) > level or (len(open_lists) == level and open_lists[-1] != tag):
            parts.append(f"</li></{open_lists.pop()}>")
        if len(open_lists) == level:
            parts.append("</li>\n")
        else:
            parts.append(f'<{tag} dir="auto">\n')
            open_lists.append(tag)
        if item.kind == "checkbox":
            parts.append(
                f'<li class="checkbox"><input type="checkbox" disabled{" checked" * bool(item.marker)}> '
            )
        elif label := label_of(item):
            parts.append(f'<li class="labelled">{escape(label)}')
        else:
            parts.append("<li>" if number is None else f'<li value="{number}">')
        parts.append(_inline(item.spans))
    return "".join(parts) + "".join(f"</li></{tag}>" for tag in reversed(open_lists))


def _table(block: Block) -> str:
    lines = ["<table>"]
    for row, cells in enumerate(grid_of(block.element.cells)):
        if row in block.page_starts:
            lines.append(page_comment(block.page_starts[row]))
        starting = (
            cell for column, cell in enumerate(cells) if not cell or (cell.row, cell.column) == (row, column)
        )
        lines.append(f"<tr>{''.join(map(_cell, starting))}</tr>")
    return "\n".join([*lines, "</table>"])


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    tag = "th" if cell.is_header else "td"
    spans = {"rowspan": cell.row_span, "colspan": cell.column_span}
    attributes = "".join(f' {name}="{count}"' for name, count in spans.items() if count > 1)
    return f"<{tag}{attributes}>{_inline(cell.spans)}</{tag}>"


def _inline(spans: Sequence[Span]) -> str:
    return "".join(map(_span, spans))


def _span(span: Span) -> str:
    if isinstance(span, Join):
        return page_comment(span.page) if span.page else ""
    text = mathml(span.text, "inline") if span.is_math else escape(span.text, quote=False)
    tags = {
        "sup": span.script == "super",
        "sub": span.script == "sub",
        "em": span.is_italic,
        "strong": span.is_bold,
        "del": span.is_struck,
    }
    for tag, applies in tags.items():
        if applies:
            text = f"<{tag}>{text}</{tag}>"
    return f'<a href="{escape(as_url(span.link))}">{text}</a>' if span.link else text
