"""Reads converted Markdown as a renderer would, so that what a reader cannot see counts as missing."""

import re
from dataclasses import replace

from markdown_it import MarkdownIt

from benchmarks.documents.content import Cell, Content, read_html

# A footnote of one word would be taken for a link's definition.
_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("reference")
_CODE_OR_FORMULA = re.compile(
    r"""
    (?P<ticks>`+) .*? (?P=ticks)
    | \$\$ (?P<display>.+?) \$\$
    | \\[(\[] (?P<bracketed>(?:(?!\\[)\]]).)*? (?:[=^]|\\[a-z]) .*?) \\[)\]]
    | \\.
    # As in Pandoc, prices are no formula. Nor does one reach into the next cell.
    | \$(?!\s) (?P<inline>(?:(?!\ \|\ |</t[dh]>) [^$\n])+) (?<![\s\\])\$(?!\d)
    """,
    re.DOTALL | re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"!\[(?:image|picture|figure)\]", re.IGNORECASE)
_TICK = re.compile(r"^(\s*(?:[-*+] )?)\[x\]", re.IGNORECASE | re.MULTILINE)
_STACKED = " - "  # docling-core joins the rows of a table's header with this


def read_markdown(text: str, *, has_formulas: bool) -> Content:
    """On a page without formulas, mathematics is only a way to write text, such as a footnote's mark."""

    def as_element(match: re.Match[str]) -> str:
        latex = match["display"] or match["bracketed"] or match["inline"]
        if latex is None:
            return match[0]
        tag = "math" if has_formulas else "span"
        latex = latex if has_formulas else re.sub(r"\\[a-zA-Z]+", " ", latex)
        return f"<{tag}>" + "".join(f"&#{ord(character)};" for character in latex) + f"</{tag}>"

    text = _TICK.sub(r"\1☒", _PLACEHOLDER.sub("![]", text))
    tokens = _PARSER.parse(_CODE_OR_FORMULA.sub(as_element, text))
    for token in tokens:
        if token.type == "list_item_open" and token.info:
            token.attrSet("value", token.info)
    content = read_html(_PARSER.renderer.render(tokens, _PARSER.options, {}))
    return replace(content, tables=[_unstacked(table) for table in content.tables])


def _unstacked(table: list[Cell]) -> list[Cell]:
    """A pipe table has one row of headings, so "2025 - Sales" stands for two cells, one above the other."""
    headings = [(cell, cell.text.split(_STACKED)) for cell in table if cell.row == 0]
    extra = max((len(parts) for _, parts in headings), default=1) - 1
    stacked = [
        replace(cell, row=extra - height, text=part)
        for cell, parts in headings
        for height, part in enumerate(reversed(parts))
    ]
    return stacked + [replace(cell, row=cell.row + extra) for cell in table if cell.row > 0]
