"""A grammar as it is given to the compiler, and as the cache of compiled ones knows it."""

from typing import Any, NamedTuple


class GrammarSpec(NamedTuple):
    kind: Any  # json, regex, choice or grammar
    text: str
    strict: bool = False  # a schema's keyword that cannot be enforced is refused, and not left out
    compact: bool = False
