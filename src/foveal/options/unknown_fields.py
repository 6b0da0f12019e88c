"""What becomes of a request's fields that foveal does not declare. Clients are written for many servers.

One that another server would let change the answer is refused, with what to send instead, and so is a
near miss of a known name. Any other is left out, and named in the log.
"""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

from foveal.errors import RequestError
from foveal.utils.notices import notice_for_client

_LONGEST_NAME = 60
_MOST_SPELT = 64  # of one object's unknown names; a body can hold millions, and each takes microseconds
_SHORTEST_MISSPELT = 6  # one letter turns a shorter name into another word, as `seed` into `speed`
_MEANT_AS_WRITTEN = ("context", "models")  # by Azure's and OpenRouter's clients


class Unsupported(NamedTuple):
    instead: str  # a sentence
    idle: tuple[object, ...] = (False, "", [], {})  # the values with which it asks for nothing


class FieldError(RequestError):
    """Its message begins with the field's name, so that the way to the field can be put before it."""

    @property
    def field(self) -> str:
        return str(self.args[0]).partition(" is not ")[0]


def instead(advice: str, *names: str) -> dict[str, Unsupported]:
    return dict.fromkeys(names, Unsupported(advice))


def known_fields(
    given: Mapping[Any, Any],
    known: Collection[str],
    unsupported: Mapping[str, Unsupported] = MappingProxyType({}),
) -> dict[str, Any]:
    """Null counts as not sent."""
    fields, unknown = {}, count()
    for key, value in given.items():
        if value is None:
            continue
        if key in known:
            fields[key] = value
            continue
        name = str(key)[:_LONGEST_NAME]
        if name in unsupported:
            if not (isinstance(value, int | float | str | list | dict) and value in unsupported[name].idle):
                raise FieldError(f"{name} is not supported. {unsupported[name].instead}")
        elif next(unknown) < _MOST_SPELT:
            check_spelling(name, known)
        notice_for_client(f"The field {name!a} has no effect.")
    return fields


def check_spelling(name: str, known: Collection[str]) -> None:
    """A near miss differs in case, in separators or in number, or by one slip of the fingers."""
    if name in _MEANT_AS_WRITTEN:
        return
    plain, meant = _plain(name[:_LONGEST_NAME]), _by_variant(frozenset(known))
    swaps = (plain[:i] + plain[i + 1] + plain[i] + plain[i + 2 :] for i in range(len(plain) - 1))
    for variant in (*_variants(plain), *swaps):
        if variant in meant:
            shown = ascii(name[:_LONGEST_NAME])[1:-1]
            raise FieldError(f"{shown} is not a known field. Did you mean {meant[variant]}?")


@lru_cache(128)
def _by_variant(known: frozenset[str]) -> dict[str, str]:
    nearby = {variant: name for name in sorted(known) for variant in _variants(_plain(name))}
    return nearby | {_plain(name): name for name in sorted(known)}


def _variants(plain: str) -> list[str]:
    """Two names share one if they differ by a letter that is added, lost or changed."""
    shorter = range(len(plain) if len(plain) >= _SHORTEST_MISSPELT else 0)
    return [plain, plain.removesuffix("s"), *(plain[:i] + plain[i + 1 :] for i in shorter)]


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
