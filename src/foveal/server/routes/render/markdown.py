"""Turns a model's Markdown into HTML that the page can show as it is."""

import re
import time
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from foveal.documents.writers.mathml import to_mathml
from foveal.errors import RequestError
from foveal.media.cancellation import check_cancelled
from foveal.parsers.markdown.as_written import keep_cells, keep_signs
from foveal.parsers.markdown.formulas import add_formulas

_MAX_SECONDS = 5
_MAX_BLOCK_TOKENS = 100_000  # a short text can fill tables with empty cells
_AMOUNT = re.compile(r"[$€£]?[\d.]")
_OWN_TAG = re.compile(
    r"<!-- page \d+ -->|(?P<kept></?del>)|(?P<picture><!-- picture -->|!\[Image\]\((?P<path>[\w%~./-]+)\))"
)
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def to_html(text: str, *, is_document: bool = False) -> str:
    """HTML in the text stays text, and the result makes a browser load nothing."""
    html: str = _new_parser(is_document).render(text, {"deadline": time.monotonic() + _MAX_SECONDS})
    return html


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


class _Renderer(RendererHTML):
    """Each method writes the tokens of its name."""

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        description = self.renderInlineAsText(tokens[idx].children, options, env)
        return escapeHtml(f"[Picture: {description}]" if description else "[Picture]")

    def formula(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """One that cannot be drawn is shown as it was written."""
        _check_time(env)
        token = tokens[idx]
        mathml = to_mathml(token.content, "block" if token.info == "block" else "inline")
        return mathml or f"<code>{escapeHtml(token.markup)}</code>"

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        tokens[idx].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        return self.renderToken(tokens, idx, options, env)

    def list_item_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """A browser would count the items itself, and turn a sign into a bullet."""
        item = tokens[idx]
        text = tokens[idx + 2].content if tokens[idx + 1].type == "paragraph_open" else ""
        is_bullet = item.markup == "*" or (item.markup == "-" and not _AMOUNT.match(text))
        item.attrSet("data-marker", "•" if is_bullet else item.info + item.markup)
        if item.info:
            item.attrSet("value", int(item.info))
        return self.renderToken(tokens, idx, options, env)

    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """What follows the opening marks is mostly a language's name, but may be the first line."""
        label = tokens[idx].info.strip() and f"<small>{escapeHtml(tokens[idx].info.strip())}</small>"
        return f"<pre>{label}<code>{escapeHtml(tokens[idx].content)}</code></pre>\n"

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The page's security policy allows no style attribute."""
        if style := tokens[idx].attrs.pop("style", None):
            tokens[idx].attrSet("class", str(style).removeprefix("text-").replace(":", "-"))
        return self.renderToken(tokens, idx, options, env)

    th_open = td_open


def _check_time(env: EnvType) -> None:
    check_cancelled()
    if time.monotonic() > env["deadline"]:
        raise RequestError(f"Formatting the text took more than {_MAX_SECONDS} s.")


def _check_block(state: StateBlock, *_: Any) -> bool:
    _check_time(state.env)
    if len(state.tokens) > _MAX_BLOCK_TOKENS:  # markdown-it itself bounds what one table adds
        raise RequestError("The text has too much markup to be formatted.")
    return False


def _check_inline(state: StateInline, *_: Any) -> bool:
    _check_time(state.env)
    return False


def _own_tag(state: StateInline, silent: bool) -> bool:
    """A document's writer leaves comments and pictures, and escapes any that were printed on the page."""
    if not (found := _OWN_TAG.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        picture = found["picture"] and f'<span data-picture="{found["path"] or "/"}">[Picture]</span>'
        state.push("html_inline", "", 0).content = found["kept"] or picture or ""
    state.pos = found.end()
    return True


def _new_parser(is_document: bool) -> MarkdownIt:
    """One for each text, since a parser is not safe to share between threads."""
    parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
    parser.disable("reference")  # a line that defines an address would vanish
    parser.use(keep_cells).use(add_formulas, is_document=is_document)
    if is_document:
        parser.inline.ruler.before("html_inline", "own_tag", _own_tag)
    else:
        parser.use(keep_signs)
    # These rules match nothing. As the first ones, they run at each step.
    parser.block.ruler.before("formula", "limits", _check_block)
    parser.inline.ruler.before("text", "limits", _check_inline)
    return parser
