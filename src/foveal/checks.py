"""Checks of users' values. Each returns the value in its plain type, or refuses it by name."""

import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NoReturn

from foveal.errors import RequestError


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = int(value)
        if whole >= low and (high is None or whole <= high):
            return whole
    refuse(
        name, f"an integer of at least {low}" if high is None else f"an integer from {low} to {high}", value
    )


def number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)
            if math.isfinite(real) and (real > low if above else real >= low) and real <= high:
                return real
    ceiling = f" and at most {high:g}" if high < math.inf else ""
    refuse(name, f"a finite number {'above' if above else 'of at least'} {low:g}{ceiling}", value)


def boolean(name: str, value: object) -> bool:
    return value if isinstance(value, bool) else refuse(name, "true or false", value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        refuse(name, "valid Unicode, without lone surrogates", value)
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


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    return [
        # The general check takes a microsecond, and there may be millions.
        given
        if type(given) is int and 0 <= given < vocab_size
        else integer(f"each of {name}", given, 0, vocab_size - 1)
        for given in items(name, value)
    ]
