"""What the writers take: elements that are fit to write, with the places where pages begin."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from foveal.documents.page import ReadPage
from foveal.documents.tables import with_header
from foveal.parsers.elements import Element, Span

PictureAddress = Callable[[ReadPage, Element], str | None]
LIST_KINDS = ("list_item", "checkbox")
MARGIN_KINDS = ("page_header", "page_footer")
_SAFE_LINK = re.compile(r"https?://\S|mailto:\S", re.IGNORECASE)
_SYMBOL_BULLET = re.compile("[\uf000-\uf0ff] ")  # Word's bullets are private characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Join(Span):
    """Stands where a paragraph goes on in another column, or on the page that it names."""

    text: str = ""
    page: int | None = None


@dataclass
class Block:
    """An element, which may have been joined from several."""

    element: Element
    parts: list[tuple[ReadPage, Element]]
    page_starts: dict[int, int] = field(default_factory=dict)
    """For a table, the number of each further page by the row with which it begins."""

    @property
    def page(self) -> ReadPage:
        return self.parts[0][0]


Flow = Sequence[Block | ReadPage]
"""A page stands for its own start, unless that is within a block."""


def tidied(page: ReadPage) -> ReadPage:
    """A copy without empty elements or unsafe links, and with a mark if something is missing."""
    elements: list[Element] = []
    for element in map(_tidied, page.elements):
        if elements and _is_caption_above(element, elements[-1]):
            elements.insert(-1, element)
        elif element.text.strip() or element.kind in ("picture", "checkbox"):
            elements.append(element)
    if page.source == "failed":
        elements.append(_mark(f"[Page {page.number} is missing: it could not be read.]"))
    elif page.is_incomplete:
        elements.append(_mark(f"[Part of page {page.number} may be missing.]"))
    return replace(page, elements=elements)


def captions_of(elements: Sequence[Element]) -> dict[int, Element]:
    """By the `id` of a table or picture. Between two, a caption is above a table and below a picture."""
    captions: dict[int, Element] = {}
    for place, caption in enumerate(elements):
        if caption.kind == "caption":
            before, after = elements[max(place - 1, 0) : place], elements[place + 1 : place + 2]
            beside = [*after, *before] if before and before[0].kind == "table" else [*before, *after]
            free = (each for each in beside if each.kind in ("table", "picture") and id(each) not in captions)
            if owner := next(free, None):
                captions[id(owner)] = caption
    return captions


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def as_url(address: str) -> str:
    """Escapes what could end a link or a table's cell, and leaves the address's own escapes."""
    return quote(printable(address), safe="%/:?#@!&*+,;=~")


def latex_of(span: Span) -> str | None:
    """For a span of mathematics, or a script."""
    if span.is_math:
        latex = span.text.strip()
    elif span.script:
        latex = re.sub(r"[#$%&_{}\\^~]", _latex_symbol, span.text.strip()).replace(" ", "\\ ")
    else:
        return None
    return f"{'^' if span.script == 'super' else '_'}{{{latex}}}" if span.script else latex


def plain_text(spans: Sequence[Span]) -> str:
    """For formats without styles. It keeps those that change the meaning, in Markdown's notation."""
    parts = []
    for span in spans:
        text = core = span.text.strip()
        if core and (latex := latex_of(span)):
            text = f"${latex}$"
        if core and span.is_struck:
            text = f"~~{text}~~"
        parts.append(span.text.replace(core, text, 1))
    return "".join(parts)


def _latex_symbol(found: re.Match[str]) -> str:
    return {"\\": "\\backslash{}", "^": "\\wedge{}", "~": "\\sim{}"}.get(found[0], f"\\{found[0]}")


def _tidied(element: Element) -> Element:
    cells = [replace(cell, spans=_tidied_spans(cell.spans)) for cell in element.cells]
    kind = "text" if element.kind == "table" and not cells else element.kind
    spans = [Span(printable(element.text))] if kind == "code" else _tidied_spans(element.spans)
    marker = "".join(printable(element.marker).split())
    if kind == "list_item" and spans and _SYMBOL_BULLET.match(spans[0].text):
        spans = _tidied_spans([replace(spans[0], text=spans[0].text[1:]), *spans[1:]])
    if kind in ("title", "heading") and all(span.is_italic for span in spans):
        spans = [replace(span, is_italic=False) for span in spans]
    if kind == "footnote" and len(spans) > 1 and spans[0].script == "super":
        spans = _tidied_spans([spans[0], Span(" "), *spans[1:]])  # Its mark is no part of its first word.
    return replace(element, kind=kind, spans=spans, cells=with_header(cells), marker=marker)


def _tidied_spans(spans: list[Span]) -> list[Span]:
    """On one line, with single spaces, and with neighbours of one style made one."""
    tidy: list[Span] = []
    for span in spans:
        text = re.sub(r"[^\S\xa0]+", " ", printable(span.text))
        if not tidy or tidy[-1].text.endswith(" "):
            text = text.lstrip()
        link = span.link.strip() if span.link and _SAFE_LINK.match(span.link.strip()) else None
        new = replace(span, text=text, link=link)
        if tidy and not new.is_math and replace(tidy[-1], text=text) == new:
            tidy[-1] = replace(new, text=tidy[-1].text + text)
        elif text:
            tidy.append(new)
    while tidy and not tidy[-1].text.strip():
        tidy.pop()
    return [*tidy[:-1], replace(tidy[-1], text=tidy[-1].text.rstrip())] if tidy else []


def _is_caption_above(element: Element, before: Element) -> bool:
    """A model may write a caption after its table, wherever it is printed."""
    if element.kind != "caption" or before.kind not in ("table", "picture") or not element.text:
        return False
    if not (element.box and before.box):
        return False
    overlaps = element.box.left < before.box.right and before.box.left < element.box.right
    return overlaps and element.box.top < before.box.top


def _mark(text: str) -> Element:
    return Element("text", spans=[Span(text, is_italic=True)])
