"""What becomes of a request's fields that foveal does not declare. Clients are written for many servers.

One that another server would let change the answer is refused, with what to send instead, and so is a
near miss of a known name. Any other is left out, and named in the log.
"""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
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

    def __init__(self, field: str, fault: str) -> None:
        super().__init__(f"{field} {fault}")
        self.field = field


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
                raise FieldError(name, f"is not supported. {unsupported[name].instead}")
        elif next(unknown) < _MOST_SPELT:
            check_spelling(name, known)
        notice_for_client(f"The field {name!a} has no effect.")
    return fields


def check_spelling(name: str, known: Collection[str]) -> None:
    """A near miss differs in case, in separators or in number, or by one slip of the fingers."""
    if name in _MEANT_AS_WRITTEN:
        return
    plain, by_plain = _plain(name[:_LONGEST_NAME]), _by_plain(frozenset(known))
    if len(plain) < _SHORTEST_MISSPELT:
        alike = [each for each in by_plain if sorted(each.rstrip("s")) == sorted(plain.rstrip("s"))]
    else:
        alike = [each for each in by_plain if abs(len(each) - len(plain)) <= 1]
    for meant in get_close_matches(plain, alike, n=1, cutoff=0.8):
        shown = ascii(name[:_LONGEST_NAME])[1:-1]
        raise FieldError(shown, f"is not a known field. Did you mean {by_plain[meant]}?")


@lru_cache(128)
def _by_plain(known: frozenset[str]) -> dict[str, str]:
    return {_plain(name): name for name in sorted(known)}


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
