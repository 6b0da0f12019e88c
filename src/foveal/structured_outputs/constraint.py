"""What a grammar, a grammar that follows thoughts, and a list of bans have in common."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from foveal.structured_outputs.matcher import GrammarError


class Constraint(Protocol):
    """Says which tokens may come next in one answer, and must see each before the next is drawn."""

    def copy(self) -> "Constraint": ...

    def allowed(self) -> bytes | None: ...

    def allowed_after(self, draft: Sequence[int]) -> Iterator[bytes | None]: ...

    def advance(self, token_id: int) -> bool: ...

    def error(self) -> GrammarError | None: ...
