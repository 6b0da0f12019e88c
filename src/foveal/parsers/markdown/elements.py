"""Reads a page of Markdown as elements. It goes by way of HTML, in which models also write their tables."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from html.parser import HTMLParser
from typing import Any

from markdown_it import MarkdownIt, rules_inline
from markdown_it.token import Token

from foveal.parsers.doctags_elements import spans_of
from foveal.parsers.elements import Element, Kind, Span
from foveal.parsers.markdown.as_written import keep_cells, keep_signs
from foveal.parsers.markdown.formulas import add_formulas
from foveal.parsers.markdown.tables import Table

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_KINDS: dict[str, Kind] = {"li": "list_item", "pre": "code", "caption": "caption", "figcaption": "caption"}
_BLOCKS = (
    *_HEADINGS,
    *_KINDS,
    "p",
    "div",
    "center",
    "figure",
    "blockquote",
    "hr",
    "ul",
    "ol",
    "html",
    "body",
)
_TABLE_PARTS = ("table", "thead", "tbody", "tfoot", "tr", "td", "th")
_STYLES = {
    **dict.fromkeys(("b", "strong"), "bold"),
    **dict.fromkeys(("i", "em"), "italic"),
    **dict.fromkeys(("s", "del", "strike"), "struck"),
    **{name: name for name in ("sup", "sub", "math", "a", "u", "span", "code")},
}
# Any other tag, such as <vector>, was printed on the page.
_NAMES = "|".join([*_BLOCKS, *_TABLE_PARTS, *_STYLES, "br", "img"])
_ATTRIBUTE = r"""\s+[\w-]+=(?:"[^"<>]*"|'[^'<>]*'|[\w%]+)"""
_NO_TAG = re.compile(rf"<(?!/?(?:{_NAMES})(?:{_ATTRIBUTE})*\s*/?>)")
_CHECKBOX = re.compile(r"\[([ xX])\] ")
_PLACEHOLDER = re.compile(r"(?:image|picture|figure|img)?\W*\d*", re.IGNORECASE)


def elements(text: str) -> list[Element]:
    reader = _Reader()
    reader.feed(_as_html(text))
    reader.close()
    found = [each for each in reader.elements if each.text.strip() or each.kind == "picture"]
    return [_finished(each) for each in found]


def _as_html(text: str) -> str:
    parser = MarkdownIt("js-default", {"html": True})
    # An indented line is seldom code, and a line that defines an address would vanish.
    parser.disable(["code", "reference"]).use(keep_cells).use(add_formulas, is_document=False).use(keep_signs)
    # A model that is asked for Markdown does escape some signs.
    parser.enable("entity").inline.ruler.before("signs", "meant_escape", rules_inline.escape)
    for name in ("html_inline", "html_block"):
        parser.add_render_rule(name, _own_tags)
    parser.add_render_rule("formula", _formula)
    tokens = parser.parse(text)
    for token in tokens:
        if token.type == "list_item_open":
            token.attrSet("data-marker", token.info + token.markup)
    html: str = parser.renderer.render(tokens, parser.options, {})
    return html


def _own_tags(_: object, tokens: Sequence[Token], place: int, *__: Any) -> str:
    return _NO_TAG.sub("&lt;", tokens[place].content)


def _formula(_: object, tokens: Sequence[Token], place: int, *__: Any) -> str:
    return f'<math display="{tokens[place].info}">{escape(tokens[place].content)}</math>'


class _Reader(HTMLParser):
    """A tag that is left open ends with its block."""

    def __init__(self) -> None:
        super().__init__()
        self.elements = [Element("text")]
        self._styles = Counter[str]()
        self._link: str | None = None
        self._lists: list[int | None] = []  # the next number of each that is open
        self._table: Table | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        if self._table and tag in _TABLE_PARTS:
            self._styles.clear()
            self._table.open(tag, given)
        elif tag == "table":
            self._table = Table()
            self._begin(Element("table", cells=self._table.cells))
            self._begin(Element("text"))
        elif tag == "math" and given.get("display") == "block" and not self._is_in_cell:
            self._begin(Element("formula"))
        elif tag in _STYLES:
            self._styles[_STYLES[tag]] += 1
            self._link = given.get("href") if tag == "a" else self._link
            if tag == "code" and self.elements[-1].kind == "code":
                self.elements[-1].language = given.get("class", "").removeprefix("language-")
        elif tag == "img":
            self._add_picture("" if _PLACEHOLDER.fullmatch(alt := given.get("alt", "")) else alt)
        elif tag == "br" or self._is_in_cell:
            self.handle_data("\n")
        else:
            self._begin_block(tag, given)

    def handle_endtag(self, tag: str) -> None:
        if self._table and tag in _TABLE_PARTS:
            self._table.close(tag)
            if not self._table.depth:
                self._end_table()
        elif tag in _STYLES and not (tag == "math" and self.elements[-1].kind == "formula"):
            self._styles[_STYLES[tag]] = max(0, self._styles[_STYLES[tag]] - 1)
        elif self._is_in_cell:
            self.handle_data(" ")
        elif tag not in ("br", "img"):
            del self._lists[len(self._lists) - (tag in ("ul", "ol")) :]
            self._begin(Element("text"))

    def handle_data(self, data: str) -> None:
        styles = +self._styles
        span = Span(
            data,
            is_bold="bold" in styles,
            is_italic="italic" in styles,
            is_struck="struck" in styles,
            is_math="math" in styles,
            script="super" if "sup" in styles else "sub" if "sub" in styles else None,
            link=self._link if "a" in styles else None,
        )
        if not (self._table and self._table.cell):
            self.elements[-1].spans.append(span)
        elif styles:
            self._table.cell.spans.append(span)
        else:  # Within HTML, Markdown has found no formulas.
            self._table.cell.spans += spans_of(data)

    def close(self) -> None:
        super().close()
        self._end_table()

    @property
    def _is_in_cell(self) -> bool:
        return bool(self._table and self._table.cell)

    def _begin(self, element: Element) -> None:
        self._styles.clear()
        self.elements.append(element)

    def _begin_block(self, tag: str, given: dict[str, str]) -> None:
        last = self.elements[-1]
        if tag == "p" and last.kind == "list_item" and not last.text.strip():
            return
        element = Element(_KINDS.get(tag, "text"))
        if tag in _HEADINGS:
            element.kind = "title" if tag == "h1" else "heading"
            element.level = max(1, _HEADINGS.index(tag))
        elif tag in ("ul", "ol"):
            start = given.get("start", "")
            self._lists.append(None if tag == "ul" else int(start[:9]) if start.isdecimal() else 1)
        elif tag == "li":
            element.level, element.marker = max(1, len(self._lists)), given.get("data-marker", "")
            if not element.marker and self._lists and (number := self._lists[-1]) is not None:
                element.marker, self._lists[-1] = f"{number}.", number + 1
        self._begin(element)

    def _add_picture(self, description: str) -> None:
        if self._is_in_cell:
            self.handle_data(description)
        else:
            self.elements += [Element("picture", spans=[Span(description)]), Element("text")]

    def _end_table(self) -> None:
        if self._table:
            self._table.finish()
            self._table = None
            self._begin(Element("text"))


def _finished(element: Element) -> Element:
    if element.kind == "code":
        element.spans = [Span(element.text.strip("\n"))]
    elif element.kind == "formula":
        element.spans = [Span(" ".join(element.text.split()), is_math=True)]
    elif element.kind == "list_item":
        first, *rest = _trimmed(element.spans)
        if box := _CHECKBOX.match(first.text):
            element.kind, element.marker = "checkbox", box[1].strip().lower()
        element.spans = [replace(first, text=first.text[box.end() :]) if box else first, *rest]
    else:
        element.spans = _trimmed(element.spans)
    for cell in element.cells:
        cell.spans = _trimmed(cell.spans)
    return element


def _trimmed(spans: list[Span]) -> list[Span]:
    """On one line, and without space at either end."""
    shown = [place for place, span in enumerate(spans) if span.text.strip()]
    if not shown:
        return []
    spans = [
        replace(span, text=re.sub(r"\s*\n\s*", " ", span.text)) for span in spans[shown[0] : shown[-1] + 1]
    ]
    spans[0] = replace(spans[0], text=spans[0].text.lstrip())
    spans[-1] = replace(spans[-1], text=spans[-1].text.rstrip())
    return spans
