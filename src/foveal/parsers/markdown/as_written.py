"""Rules that keep Markdown from swallowing characters which a model meant as text.

A model seldom escapes anything. A stray sign on the page costs little, and a lost one changes the answer.
"""

import re

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_OPERAND = "0-9A-Za-z\\u00c0-\\u052f"  # scripts without spaces have emphasis between any two letters
_SIGNS = re.compile(
    rf"(?<=[{_OPERAND})\]])\*+(?=[{_OPERAND}(\[]|[-.]\d)"  # 2*3*4
    r"|(?<=[/.])\*(?=[/.])|(?<=\S)\*(?=\.[A-Za-z])"  # a/*/b/*.txt
    r"|__+"  # __init__
    r"|\\[^\w\s$]|\\_"  # \\host\*.txt
)
_ONLY_A_MARK = re.compile(r"(?:\d+[.)]|[-+*>]|#+)\s*$|\d{4,}[.)]")  # 1284500.
_COMPARISON = re.compile(r">\s*[-=$\d]")  # > 5 mm


def keep_signs(parser: MarkdownIt) -> None:
    """For an answer. A converted document has its signs escaped."""
    parser.disable(["entity", "lheading"])
    parser.inline.ruler.before("escape", "signs", _signs)
    parser.block.ruler.at("blockquote", _quotation, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.block.ruler.before("blockquote", "mark", _lone_mark)


def keep_cells(parser: MarkdownIt) -> None:
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def _signs(state: StateInline, silent: bool) -> bool:
    if not (found := _SIGNS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _quotation(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return not _COMPARISON.match(getLine(state, start)) and rules_block.blockquote(state, start, end, silent)


def _lone_mark(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A mark with nothing after it is the answer itself, and no list is so long as to count in years."""
    return bool(_ONLY_A_MARK.match(getLine(state, start))) and rules_block.paragraph(
        state, start, end, silent
    )


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Markdown would drop the cells of a row that is longer than the header."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    tokens: list[Token] = []
    unread: list[str] = []
    for token in state.tokens[first:]:
        if token.type == "tr_open" and token.map:
            line = getLine(state, token.map[0]).strip()
            unread = escapedSplit(line.removeprefix("|"))[::-1]
            del unread[: not unread[0]]  # what follows the last bar
        elif token.type == "inline" and unread:
            unread.pop()
        elif token.type == "tr_close":
            for cell in reversed(unread):
                inline = Token("inline", "", 0, content=cell.strip(), children=[])
                tokens += [Token("td_open", "td", 1), inline, Token("td_close", "td", -1)]
        tokens.append(token)
    state.tokens[first:] = tokens
    return True
