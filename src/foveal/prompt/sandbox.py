"""Runs chat templates, which come with checkpoints and so are not trusted, within bounds."""

import json
import sys
import time
from collections.abc import Mapping
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foveal.errors import RequestError

MAX_CHARACTERS = 1 << 25
MAX_SECONDS = 10.0


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - declared so by Jinja

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One product or power could take all memory before any other bound is looked at."""
        sizes = [len(x) if isinstance(x, str | list | tuple) else abs(x) for x in (left, right)]
        repeats = any(isinstance(x, str | list | tuple) for x in (left, right))
        if (repeats and sizes[0] * sizes[1] > MAX_CHARACTERS) or (operator == "**" and max(sizes) > 1024):
            _fail(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        _fail(f"it may not use the attribute {attribute!r}")


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, indent: int | None = None, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals |= {"raise_exception": _fail, "strftime_now": lambda form: datetime.now().strftime(form)}


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        try:
            self.variables = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
            self._template = _ENVIRONMENT.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise RequestError(f"The chat template is not valid Jinja: {error}", "chat_template") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = time.monotonic() + MAX_SECONDS

        def watch(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_code.co_filename != "<template>":
                return None
            if time.monotonic() > deadline:
                _fail(f"it ran for more than {MAX_SECONDS:g} s")
            return watch

        pieces, size, tracer = [], 0, sys.gettrace()
        sys.settrace(watch)  # a loop that prints nothing never comes back to be checked
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_CHARACTERS:
                    _fail(f"its output exceeds {MAX_CHARACTERS:,} characters")
        except Exception as error:  # a template can make any operation fail
            raise RequestError(f"The chat template failed on these messages: {error}", "messages") from error
        finally:
            sys.settrace(tracer)
        return "".join(pieces)
