"""From a body's bytes to JSON values that every later step can hold, walk and write out again."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NoReturn

import pydantic_core

from foveal.errors import RequestError
from foveal.server.protocol.wire import Json, Refusal

MAX_VALUES = 2**21
MAX_DEPTH = 100
MAX_WIDE_TEXT_BYTES = 2**25  # far more than a context holds
_BYTES_PER_VALUE = 64  # once parsed; its spelling may take two


def json_object(
    data: bytes | bytearray, what: str = "The body", charge: Callable[[int], None] = lambda _: None
) -> Json:
    """`charge` hears of the memory that the values will take beside their text."""
    if (values := count_values(data)) > MAX_VALUES:
        raise Refusal(413, f"{what} has more than {MAX_VALUES:,} JSON values.")
    if len(data) > MAX_WIDE_TEXT_BYTES and _wide_text_bytes(data) > MAX_WIDE_TEXT_BYTES:
        raise Refusal(413, f"{what} has more than {MAX_WIDE_TEXT_BYTES:,} bytes of text that is not ASCII.")
    charge(values * _BYTES_PER_VALUE)
    try:
        given = _parsed(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise RequestError(f"{what} must be a JSON object.")
    return given


def count_values(data: bytes | bytearray) -> int:
    """No fewer than there are, without parsing."""
    return sum(map(data.count, (b",", b"[", b"{")))


def check_writable(field: str, value: object) -> None:
    """Replies, prompts and grammars spell some fields out again, which these two would break."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(math.isinf(entry) for entry in level if type(entry) is float):
            raise RequestError(f"{field} has a number too large for a 64-bit float.", field)
        if not (holders := [entry for entry in level if type(entry) in (dict, list)]):
            return
        level = list(chain.from_iterable(h.values() if type(h) is dict else h for h in holders))
    raise RequestError(f"{field} is nested more than {MAX_DEPTH} deep.", field)


def _wide_text_bytes(data: bytes | bytearray) -> int:
    """One emoji makes Python hold its whole string at four bytes a character. Media has none."""
    plain = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")  # so that each quote begins or ends a string
    strings = (match[0] for match in islice(re.finditer(b'"[^"]*"', plain), 2 * MAX_VALUES))
    return sum(len(s) for s in strings if not s.isascii() or s.count(b"\\u") > s.count(b"\\u00"))


def _parsed(data: bytes | bytearray) -> object:
    # `json` first decodes the whole body, at four bytes a character if one emoji is in it.
    with suppress(ValueError):
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
    # But it takes byte-order marks, and lone surrogates, which can then be refused by their field's name.
    return json.loads(data, parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
