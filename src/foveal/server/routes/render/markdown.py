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

from foveal.errors import RequestError
from foveal.media.cancellation import check_cancelled

_MAX_SECONDS = 5
# A short text can fill tables with empty cells, or use one long address many times.
_MAX_BLOCK_TOKENS, _MAX_LINK_CHARACTERS = 100_000, 2**20
_TOO_MUCH = "The text has too much markup to be formatted."
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def to_html(text: str) -> str:
    """HTML in the text stays text, and the result makes a browser load nothing."""
    parser, env = _new_parser(), {"deadline": time.monotonic() + _MAX_SECONDS}
    tokens = parser.parse(text, env)
    links = (inner for token in tokens for inner in token.children or () if inner.type == "link_open")
    if sum(len(str(value)) for link in links for value in link.attrs.values()) > _MAX_LINK_CHARACTERS:
        raise RequestError(_TOO_MUCH)
    html: str = parser.renderer.render(tokens, parser.options, env)
    return html


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


class _Renderer(RendererHTML):
    """Each method writes the tokens of its name."""

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        description = self.renderInlineAsText(tokens[idx].children, options, env)
        return escapeHtml(f"[Picture: {description}]" if description else "[Picture]")

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        tokens[idx].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        return self.renderToken(tokens, idx, options, env)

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
        raise RequestError(_TOO_MUCH)
    return False


def _check_inline(state: StateInline, *_: Any) -> bool:
    _check_time(state.env)
    return False


def _new_parser() -> MarkdownIt:
    """One for each text, since a parser is not safe to share between threads."""
    parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
    # These rules match nothing. As the first ones, they run at each step.
    parser.block.ruler.before("table", "limits", _check_block)
    parser.inline.ruler.before("text", "limits", _check_inline)
    return parser
