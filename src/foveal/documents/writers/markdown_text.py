"""Spans as Markdown. Text is escaped only where it could be taken for markup, so that it stays readable."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from unicodedata import category

from foveal.documents.blocks import Join, as_url, latex_of
from foveal.parsers.elements import Span

_ADDRESS = r"(?:[\w.+-]+@[\w.-]+|https?://[^\s<>]*)>"
# Not every renderer honours a backslash before a tag.
_ENTITIES = re.compile(rf"&(?=#?\w+;)|<(?!{_ADDRESS})(?=[A-Za-z/!?]|[^\s<>]*@)")
_ALWAYS = r"\\(?=[^\w\s]|_|$)|(?<=!)\[|\](?=\()|\[(?=\^)|" + rf"<(?={_ADDRESS})"
# These are markup only in pairs. Between spaces, and an underscore within a word, they never are.
_PAIRED = {
    "`": "`",
    "*": r"(?<! )\*|\*(?! )",
    "_": r"(?<![^\W_])(?<! )_|(?<![^\W_])_(?! )|(?<! )_(?![^\W_])",
    "~": r"(?<! )~|~(?=~|$)",
}
_BLOCK_START = re.compile(
    r"#{1,6}(?: |$)|>|[-+*](?: |$)|[-*_ ]{3,}$|```|~~~|\[.*\]:|\[[ xX]\]|\d{1,9}(?=[.)](?: |$))"
)


class _Markup(str):
    """A piece that is written as it is."""

    __slots__ = ()


class _Label(str):
    """A piece of a link's text."""

    __slots__ = ()


def inline(spans: Sequence[Span]) -> str:
    pieces = _styled(list(_spaced(spans)), 0)
    whole = "".join(pieces)
    patterns = [_ALWAYS, *(pattern for mark, pattern in _PAIRED.items() if whole.count(mark) > 1)]
    if whole.count("$") > 1 and re.search(r"\S\$(?!\d)", whole):  # Prices alone close no formula.
        patterns.append(r"\$")
    written: list[str] = []
    runs = [(kind, "".join(run)) for kind, run in groupby(pieces, type)]
    for place, (kind, text) in enumerate(runs):
        if kind is _Markup and text.startswith("[") and written and written[-1].endswith("!"):
            written[-1] = written[-1][:-1] + "&#33;"  # or the link would be a picture
        pattern = "|".join([*patterns, r"[\[\]]"] if kind is _Label else patterns)
        blank = _blank(is_first=place == 0, is_last=place == len(runs) - 1)
        written.append(text if kind is _Markup else _escaped(text, pattern, blank))
    return "".join(written)


def paragraph(spans: Sequence[Span]) -> str:
    """For the start of a line, where more is markup."""
    text = inline(spans)
    if not (start := _BLOCK_START.match(text)):
        return text
    place = start.end() if start[0].isdigit() else 0
    return f"{text[:place]}\\{text[place:]}"


def formula(latex: str) -> str:
    """Spaces, which LaTeX ignores, keep it inert for a renderer that knows no mathematics."""
    latex = re.sub(r"\\.|\$|\\$", lambda found: {"$": r"\$", "\\": ""}.get(found[0], found[0]), latex)
    return re.sub(r"<(?=\S)|\](?=[(:])", r"\g<0> ", latex).strip()


def page_comment(number: int) -> str:
    return f"<!-- page {number} -->"


def _blank(*, is_first: bool, is_last: bool) -> str:
    """The pattern of a form's line to write on, which needs no escapes unless it touches something."""
    before = r"(?<!\S)" if is_first else "(?<= )"
    after = r"(?!\S)" if is_last else "(?= )"
    return f"({before}_{{3,}}{after})"


def _escaped(text: str, pattern: str, blank: str) -> str:
    parts = re.split(blank, text)
    parts[::2] = [re.sub(pattern, r"\\\g<0>", part) for part in parts[::2]]
    return _ENTITIES.sub(lambda found: "&amp;" if found[0] == "&" else "&lt;", "".join(parts))


def _spaced(spans: Sequence[Span]) -> Iterator[Span]:
    """A space at a span's edge keeps only the styles of both sides, since no marker may touch it."""
    last: Span | None = None
    space = ""
    for span in spans:
        core = span.text.strip()
        space += span.text[: span.text.index(core)] if core else span.text
        if not core and not (isinstance(span, Join) and span.page):
            continue
        if last and space:
            is_struck = last.is_struck and span.is_struck and last.link == span.link
            is_alike = all(style_of(last) == style_of(span) for style_of, _ in _STYLES)
            yield Span(
                space,
                is_bold=is_alike and span.is_bold,
                is_italic=is_alike and span.is_italic,
                is_struck=is_struck,
                link=span.link if last.link == span.link else None,
            )
        yield replace(span, text=core)
        last, space = span, span.text[len(span.text.rstrip()) :]


def _emphasis(span: Span) -> str:
    return "*" * (2 * span.is_bold + span.is_italic)


def _styled(spans: list[Span], depth: int) -> list[str]:
    """Links are outermost, then struck text, then emphasis."""
    if depth == len(_STYLES):
        return _leaves(spans)
    style_of, wrap = _STYLES[depth]
    runs = [(style, _styled(list(run), depth + 1)) for style, run in groupby(spans, style_of)]
    pieces: list[str] = []
    for place, (style, run) in enumerate(runs):
        before = pieces[-1] if pieces else " "
        after = runs[place + 1][1][0] if place + 1 < len(runs) else " "
        pieces += wrap(style, run, before, after) if style else run
    return pieces


def _link(address: str, run: list[str], before: str, after: str) -> list[str]:
    label = [piece if isinstance(piece, _Markup) else _Label(piece) for piece in run]
    return [_Markup("["), *label, _Markup(f"]({as_url(address)})")]


def _strike(mark: str, run: list[str], before: str, after: str) -> list[str]:
    opens = run[0][0].isalnum() or _is_boundary(before[-1])
    closes = run[-1][-1].isalnum() or _is_boundary(after[0])
    if opens and closes:
        return [_Markup(mark), *run, _Markup(mark)]
    return [_Markup("<del>"), *run, _Markup("</del>")]


def _emphasise(mark: str, run: list[str], before: str, after: str) -> list[str]:
    """Within a word it is left out, since it may not be parsed there, and would hide the word."""
    is_apart = _is_boundary(before[-1]) and _is_boundary(after[0])
    touches_mark = isinstance(before, _Markup) and before.endswith("*")
    if is_apart and not touches_mark and any(map(str.isalnum, "".join(run))):
        return [_Markup(mark), *run, _Markup(mark)]
    return run


def _is_boundary(character: str) -> bool:
    return category(character)[0] in "ZPS"


_STYLES: list[tuple[Callable[[Span], str], Callable[[str, list[str], str, str], list[str]]]] = [
    (lambda span: span.link or "", _link),
    (lambda span: "~~" * span.is_struck, _strike),
    (_emphasis, _emphasise),
]


def _leaves(spans: list[Span]) -> list[str]:
    pieces: list[str] = []
    for is_latex, run in groupby(spans, lambda span: latex_of(span) is not None):
        if is_latex:
            pieces.append(_Markup(f"${formula(''.join(latex_of(span) or '' for span in run))}$"))
            continue
        for span in run:
            if isinstance(span, Join) and span.page:
                is_after_space = bool(pieces) and pieces[-1].endswith(" ")
                pieces.append(_Markup(page_comment(span.page) + " " * is_after_space))
            else:
                pieces.append(span.text)
    return pieces
