"""Reads a page of DocLang, the XML that Granite Docling v2 writes, even if it is cut short or unsound."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from xml.sax.saxutils import unescape

from foveal.parsers.doctags_elements import cells_of
from foveal.parsers.elements import Box, Cell, Element, Kind, Span

OPENING = "<doclang>"
TASKS = tuple(f"<{name}>" for name in ("ocr", "table", "formula", "picture", "code", "layout", "detailed"))
_GRID = 512  # A location counts in these parts of the page.
_MOST_DEPTH = 32
_KINDS: dict[str, Kind] = {
    "text": "text",
    "field_item": "text",
    "heading": "heading",
    "field_heading": "heading",
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "page_header",
    "page_footer": "page_footer",
    "code": "code",
    "formula": "formula",
    "table": "table",
    "index": "table",
    "picture": "picture",
}
_STYLES = {
    "bold": {"is_bold": True},
    "italic": {"is_italic": True},
    "strikethrough": {"is_struck": True},
    "superscript": {"script": "super"},
    "subscript": {"script": "sub"},
    "formula": {"is_math": True},
}
_GROUPS = ("doclang", "group", "field_region", "list")
_CELLS = ("fcel", "ecel", "ched", "rhed", "corn", "srow", "lcel", "ucel", "xcel", "nl")
_UNPRINTED = ("description", "summary", "custom", "tabular", "head")
_WORDS = ("content", "underline", "handwriting", "rtl", "marker", "hint", "key", "value")
_EMPTY = ("location", "label", "thread", "xref", "href", "layer", "src", "checkbox", "page_break", *_CELLS)
_NAMES = "|".join({*_KINDS, *_STYLES, *_GROUPS, *_UNPRINTED, *_WORDS, *_EMPTY, "ldiv"})
TAG = re.compile(rf'</?(?:{_NAMES})(?: \w+="[^"<>]*")*/?>')
_PIECE = re.compile(rf"(<!\[CDATA\[.*?(?:\]\]>|$)|{TAG.pattern})", re.DOTALL)


@dataclass
class _Node:
    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["_Node | str"] = field(default_factory=list)

    def named(self, name: str) -> list["_Node"]:
        return [child for child in self.children if isinstance(child, _Node) and child.name == name]

    def attribute_of(self, name: str, attribute: str) -> str:
        return next((child.attributes.get(attribute, "") for child in self.named(name)), "")


def _parsed(text: str) -> list[_Node]:
    """The page, and then the elements within it that are still open."""
    stack = [_Node("doclang")]
    for place, piece in enumerate(_PIECE.split(re.sub(r'<(?:location(?: value(?:="\d*"?)?)?)?$', "", text))):
        if place % 2 == 0:
            stack[-1].children.append(unescape(piece, {"&quot;": '"', "&apos;": "'"}))
        elif piece.startswith("<!"):
            stack[-1].children.append(_Node("content", {}, [piece[len("<![CDATA[") :].removesuffix("]]>")]))
        elif (name := re.findall(r"\w+", piece)[0]) == "doclang":
            del stack[1:]
        elif piece.startswith("</"):
            depths = [depth for depth, node in enumerate(stack) if node.name == name]
            del stack[depths[-1] if depths else len(stack) :]
        else:
            stack[-1].children.append(node := _Node(name, dict(re.findall(r'(\w+)="([^"]*)"', piece))))
            if name not in _EMPTY and not piece.endswith("/>") and len(stack) < _MOST_DEPTH:
                stack.append(node)
    return stack


def open_elements(text: str) -> list[str]:
    """Within the page, the outermost first."""
    return [node.name for node in _parsed(text)[1:]]


def elements(text: str) -> list[Element]:
    return list(_within(_parsed(text)[0], 0))


def _within(group: _Node, depth: int) -> Iterator[Element]:
    """`depth` counts the lists around it. Words that stand in no element are a paragraph."""
    loose = _Node("text")
    for child in [*group.children, _Node("group")]:
        if isinstance(child, str) or child.name not in (*_KINDS, *_GROUPS):
            loose.children.append(child)
            continue
        if spans := _trimmed(_spans(loose)):
            yield Element("text", _box(loose), spans)
        loose = _Node("text")
        if child.name == "list":
            yield from _items(child, depth + 1)
        elif child.name in _KINDS:
            yield from _element(child, depth)
        elif child.children:
            yield from _within(child, depth)


def _items(node: _Node, depth: int) -> Iterator[Element]:
    head, *items = _split(node, ("ldiv",))
    yield from _within(head, depth)
    for number, item in enumerate(items, 1):
        marker = "".join(span.text for each in item.named("ldiv") for span in _spans(each)).strip()
        words = replace(item, children=item.children[1:])
        if (wrapped := words.named("text")) and not _trimmed(_spans(words, but=("text",))):
            words.children = [*wrapped[0].children, *(c for c in words.children if c is not wrapped[0])]
        first, *rest = _element(words, depth)
        if first.kind != "checkbox":
            counted = f"{number}." if node.attributes.get("class") == "ordered" else ""
            first = replace(first, kind="list_item", level=depth, marker=marker or counted)
        yield from (first, *rest)


def _element(node: _Node, depth: int) -> Iterator[Element]:
    """It, and then its captions and whatever other blocks it holds."""
    element = Element(_KINDS[node.name], _box(node))
    after: tuple[str, ...] = ("caption", "footnote", "list", "table", "picture", "group", "field_region")
    if element.kind in ("table", "picture"):
        after = after[:2]
    if element.kind == "table":
        element.cells = _cells(node)
    elif element.kind in ("code", "formula"):
        text = "".join(span.text for span in _spans(node, but=after, keeps_lines=True)).strip("\n")
        element.spans = [Span(text, is_math=element.kind == "formula")]
        language = node.attribute_of("label", "value") if element.kind == "code" else ""
        element.language = "" if language in ("undefined", "unknown", "other") else language
    else:
        link = node.attribute_of("href", "uri") or None
        element.spans = [replace(span, link=link) for span in _trimmed(_spans(node, but=after))]
    if element.kind == "heading":
        level = node.attributes.get("level", "1")
        if node.name == "heading" and level == "1":
            element.kind = "title"
        element.level = max(1, int(level[:2]) - 1) if level[:2].isdecimal() else 1
    elif element.kind == "text" and node.named("checkbox"):
        element.kind = "checkbox"
        element.marker = "x" * (node.attribute_of("checkbox", "class") == "selected")
    yield element
    blocks: list[_Node | str] = [c for c in node.children if isinstance(c, _Node) and c.name in after]
    yield from _within(_Node("group", {}, blocks), depth)


def _cells(table: _Node) -> list[Cell]:
    """The grid is that of DocTags. Each cell goes there as its number, and gets its words afterwards."""
    contents: list[list[Span]] = []
    otsl = ""
    for cell in _split(table, _CELLS)[1:]:
        tag = cell.children[0]
        assert isinstance(tag, _Node)
        otsl += f"<{tag.name.replace('corn', 'ched')}>"
        if spans := _trimmed(_spans(cell, but=("caption", "footnote"))):
            otsl += str(len(contents))
            contents.append(spans)
    cells = cells_of(otsl)
    for each in cells:
        parts = [contents[int(number)] for number in each.text.split()]
        each.spans = [span for part in parts for span in (Span(" "), *part)][1:]
    return cells


def _split(node: _Node, separators: tuple[str, ...]) -> list[_Node]:
    """What comes before the first separator, and then each separator with what follows it."""
    parts = [_Node("text")]
    for child in node.children:
        if isinstance(child, _Node) and child.name in separators:
            parts.append(_Node("text"))
        parts[-1].children.append(child)
    return parts


def _spans(node: _Node, but: tuple[str, ...] = (), keeps_lines: bool = False) -> list[Span]:
    spans: list[Span] = []
    for child in node.children:
        if isinstance(child, str):
            spans += [Span(child if keeps_lines else re.sub(r"\s+", " ", child))] if child else []
        elif child.name not in (*but, *_UNPRINTED):
            style = _STYLES.get(child.name, {})
            inner = [replace(span, **style) for span in _spans(child, (), keeps_lines)]  # type: ignore[arg-type]
            is_apart = child.name in (*_KINDS, *_CELLS, "ldiv", "value") and not (
                style or child.name == "code"
            )
            spans += [Span(" "), *inner] if is_apart and spans and spans[-1].text[-1:] != " " else inner
    return spans


def _trimmed(spans: list[Span]) -> list[Span]:
    printed = [place for place, span in enumerate(spans) if span.text.strip()]
    if not printed:
        return []
    spans = spans[printed[0] : printed[-1] + 1]
    spans[0] = replace(spans[0], text=spans[0].text.lstrip())
    spans[-1] = replace(spans[-1], text=spans[-1].text.rstrip())
    return spans


def _box(node: _Node) -> Box | None:
    values = [each.attributes.get("value", "")[:4] for each in node.named("location")[:4]]
    if len(values) < 4 or not all(value.isdecimal() for value in values):
        return None
    shares = [min(int(value), _GRID) / _GRID for value in values]
    left, right = sorted(shares[0::2])
    top, bottom = sorted(shares[1::2])
    return Box(left, top, right, bottom)
