"""Finds the LaTeX in Markdown, and turns it into MathML, which browsers draw by themselves."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from foveal.documents.writers.mathml import to_mathml

_MAX_CHARACTERS, _MAX_LINES = 4096, 64  # of one formula
_LATEX = rf".{{1,{_MAX_CHARACTERS}}}?"
_BLOCK = rf"\$\$(?P<block>{_LATEX})\$\$"
_INLINE = rf"(?P<inline>(?![\s$])(?:\\.|[^$\\]){{1,{_MAX_CHARACTERS}}})(?<!\s)\$"
_AFTER_SCRIPT = r"(?<=\}\$)"
# A document has its other dollar signs escaped, unless they stand before prices.
_IN_A_DOCUMENT = (rf"{_BLOCK}|\${_INLINE}(?:(?!\d)|{_AFTER_SCRIPT})",)
# An answer may have "5$/10$" or "$HOME/$USER".
_IN_AN_ANSWER = (
    rf"{_BLOCK}|(?:(?<!\d)\$|\$(?=[_^\\])){_INLINE}(?:(?![0-9A-Za-z])|{_AFTER_SCRIPT})",
    rf"\\\[\s(?P<block>{_LATEX})\\\]|\\\((?P<inline>{_LATEX})\\\)",
)
_CLOSINGS = {"$$": "$$", "\\[": "\\]"}


def add_formulas(parser: MarkdownIt, *, is_document: bool) -> None:
    patterns = [re.compile(each, re.DOTALL) for each in (_IN_A_DOCUMENT if is_document else _IN_AN_ANSWER)]

    def formula(state: StateInline, silent: bool) -> bool:
        matches = (pattern.match(state.src, state.pos, state.posMax) for pattern in patterns)
        if not (found := next(filter(None, matches), None)):
            return False
        if not silent:
            mathml = to_mathml(found["block"] or found["inline"], "block" if found["block"] else "inline")
            state.push("html_inline" if mathml else "code_inline", "code", 0).content = mathml or found[0]
        state.pos = found.end()
        return True

    parser.inline.ruler.before("escape", "formula", formula)
    parser.block.ruler.before("table", "formula", _lines_of_formula, {"alt": ["paragraph"]})


def _lines_of_formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps them in one paragraph, although a line that begins with a sign looks like a list's item."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if not (closing := _CLOSINGS.get(line(start)[:2])) or closing in line(start)[2:]:
        return False
    later = range(start + 1, min(end, start + _MAX_LINES))
    last = next((number for number in later if closing in line(number) or not line(number)), None)
    if last is None or not line(last):
        return False
    if not silent:
        state.push("paragraph_open", "p", 1)
        inline = state.push("inline", "", 0)
        inline.content, inline.children = "\n".join(map(line, range(start, last + 1))), []
        state.push("paragraph_close", "p", -1)
        state.line = last + 1
    return True
