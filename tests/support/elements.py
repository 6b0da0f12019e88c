"""Pages as a reader would give them."""

from foveal.documents.document import write
from foveal.documents.page import ReadPage
from foveal.parsers.elements import Box, Cell, Element, Span


def spans(content):
    parts = content if isinstance(content, list) else [content]
    return [Span(part) if isinstance(part, str) else part for part in parts]


def element(kind, content="", top=None, left=0.1, right=0.9, height=0.02, **fields):
    box = None if top is None else Box(left, top, right, top + height)
    return Element(kind, box, spans(content), **fields)


def text(content, *place, **fields):
    return element("text", content, *place, **fields)


def table(rows, top=0.1, height=0.8, header=1):
    cells = [
        Cell(row, column, spans(content), is_header=row < header)
        for row, contents in enumerate(rows)
        for column, content in enumerate(contents)
    ]
    return element("table", top=top, height=height, cells=cells)


def pages(*contents):
    return [ReadPage(number, "layer", 1000, 2000, elements=each) for number, each in enumerate(contents, 1)]


def written(document, to="md", **options):
    options = {"name": "report", "picture": lambda page, _: f"my%20pictures/{page.number}.png", **options}
    return write(document, to, **options)


def markdown_of(*elements, **options):
    """Of one page, without its comment."""
    return written(pages(list(elements)), **options).removeprefix("<!-- page 1 -->").strip()
