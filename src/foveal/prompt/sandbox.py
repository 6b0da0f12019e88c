"""Runs chat templates, which come with checkpoints and so are not trusted.

Time and output are bounded, and so is the length of each string or list that a template makes. Their
total memory is not. Repeating, concatenating and padding are checked beforehand and the rest afterwards, so
one step, such as a format with a vast width, can still take much memory before it is refused. The clock is
read between steps.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from foveal.errors import RequestError

MAX_CHARACTERS = 1 << 25
MAX_SECONDS = 10.0
# Methods and filters that take a size as a number.
_PADDERS = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"})
_DEADLINE = ContextVar("deadline", default=math.inf)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - declared so by Jinja

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _AddChecks(NodeTransformer):
    """Jinja's sandbox has no hook for statements, loops or `~`, so this puts filters into the syntax tree."""

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node, clock = self.generic_visit(node), _filtered(nodes.Const(None), "check_time")
        if isinstance(node, nodes.Concat):
            return _filtered(nodes.List(node.nodes), "concat")
        for _name, block in node.iter_fields(only=("body", "else_")):
            block[:] = [step for statement in block for step in (nodes.ExprStmt(clock), statement)]
        if isinstance(node, nodes.For):
            node.body = node.body or [nodes.ExprStmt(clock)]
            node.test = node.test and nodes.Or(clock, node.test)
        return node


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+", "%"})

    def concat(self, pieces: Iterable[object]) -> str:
        """Also joins what macros and `set` blocks print."""
        texts = list(map(str, pieces))
        _check_size("joining", sum(map(len, texts)))
        return "".join(texts)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        name = str(getattr(function, "__name__", "a call"))
        _check_padding(name, [*arguments, *options.values()])
        return _bounded(name, super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One product or power could take all memory before any other bound is looked at."""
        if operator in ("*", "**"):
            sizes = [len(x) if isinstance(x, str | list | tuple) else abs(x) for x in (left, right)]
            if any(isinstance(x, str | list | tuple) for x in (left, right)):
                _check_size(operator, sizes[0] * sizes[1])
            if operator == "**" and max(sizes) > 1024:
                _fail("the result of ** is too large")
        return _bounded(operator, super().call_binop(context, operator, left, right))

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        _fail(f"it may not use the attribute {attribute!r}")


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context  # or Jinja would evaluate it once, while compiling
def _check_time(*_: object) -> None:
    if time.monotonic() > _DEADLINE.get():
        _fail(f"it ran for more than {MAX_SECONDS:g} s")


def _check_size(step: str, size: float) -> None:
    if size > MAX_CHARACTERS:
        _fail(f"the result of {step} is too large")


def _check_padding(step: str, arguments: Iterable[object]) -> None:
    if step in _PADDERS:
        _check_size(step, max((x for x in arguments if isinstance(x, int)), default=0))


def _bounded(step: str, result: Any) -> Any:
    _check_time()
    if isinstance(result, str | bytes | list | tuple):
        _check_size(step, len(result))
    return result


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)  # keeps the mark by which Jinja passes a filter its context
    def bounded(*arguments: Any, **options: Any) -> Any:
        _check_padding(name, [*arguments, *options.values()])
        return _bounded(name, function(*arguments, **options))

    return bounded


def _to_json(value: object, indent: int | None = None, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_ENVIRONMENT.filters = {
    name: _bounded_filter(name, function)
    for name, function in {**_ENVIRONMENT.filters, "tojson": _to_json}.items()
} | {"check_time": _check_time, "concat": _ENVIRONMENT.concat}
_ENVIRONMENT.globals |= {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        try:
            self.variables = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
            tree: Any = _AddChecks().visit(_ENVIRONMENT.parse(source))
            self._template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
        except (jinja2.TemplateError, RecursionError) as error:
            raise RequestError(f"The chat template is not valid Jinja: {error}", "chat_template") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, size = [], 0
        token = _DEADLINE.set(time.monotonic() + MAX_SECONDS)
        try:
            for piece in self._template.generate(variables):
                _check_time()
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    _fail(f"its output exceeds {MAX_CHARACTERS:,} characters")
        except Exception as error:  # a template can make any operation fail
            raise RequestError(f"The chat template failed on these messages: {error}", "messages") from error
        finally:
            _DEADLINE.reset(token)
        return "".join(pieces)
