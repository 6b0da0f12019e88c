"""Checks of users' values. Each returns the value in its plain type, or refuses it by name."""

import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NoReturn

from foveal.errors import RequestError

UNICODE = "valid Unicode, without lone surrogates"


def wording(name: str, expected: str, value: object) -> str:
    return f"{name} must be {expected}, not {reprlib.repr(value)}."


def refuse(name: str, expected: str, value: object) -> NoReturn:
    """`name` is a field, an entry of one such as `stop[2]`, or a phrase, which names no field."""
    raise RequestError(wording(name, expected, value), None if " " in name else name.partition("[")[0])


def numbers(kind: str, low: float | None, high: float | None, *, above: bool = False) -> str:
    """A range in words. `kind` is integer or number."""
    noun, form = ("an integer", "") if kind == "integer" else ("a finite number", "g")
    if not above and low is not None and high not in (None, math.inf):
        return f"{noun} from {low:{form}} to {high:{form}}"
    floor = "" if low is None else f" {'above' if above else 'of at least'} {low:{form}}"
    ceiling = "" if high in (None, math.inf) else f" {'and' if floor else 'of'} at most {high:{form}}"
    return noun + floor + ceiling


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """Some languages' JSON writes every number with a fraction."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= low and (high is None or whole <= high):
            return whole
    refuse(name, numbers("integer", low, high), value)


def number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)
            if math.isfinite(real) and (real > low if above else real >= low) and real <= high:
                return real
    refuse(name, numbers("number", low, high, above=above), value)


def boolean(name: str, value: object) -> bool:
    return value if isinstance(value, bool) else refuse(name, "true or false", value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        refuse(name, UNICODE, value)
    return value


def items(name: str, value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else refuse(name, "a list", value)


def mapping(name: str, value: object, known: Collection[str] | None = None) -> Mapping[Any, Any]:
    """None counts as empty. Keys outside `known` are refused."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        refuse(name, "a dict", value)
    for key in value:
        if known is not None and key not in known:
            choices = ", ".join(sorted(known)) or "none"
            raise RequestError(f"{name}: {reprlib.repr(key)} is not supported (supported: {choices}).", name)
    return value


def _token_id(name: str, value: object, last: int) -> int:
    if isinstance(value, float):  # even a whole one, as a program's floats are more likely not ids at all
        refuse(name, numbers("integer", 0, last), value)
    return integer(name, value, 0, last)


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    # The general check takes a microsecond, and there may be millions.
    return [
        given
        if type(given) is int and 0 <= given < vocab_size
        else _token_id(f"{name}[{index}]", given, vocab_size - 1)
        for index, given in enumerate(items(name, value))
    ]
