"""What the reader of each checkpoint format gives for a tensor."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from foveal.ops.coded import Form, Matrix


class StoredTensor(Protocol):
    """A tensor that has not been read yet."""

    @property
    def name(self) -> str:
        """Within its file."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def form(self) -> Form | None:
        """If it keeps its codes."""

    @property
    def reason_to_widen(self) -> str | None:
        """If it is quantised, but comes as floats."""

    def read(self, locate: Callable[[Path], Path] = Path) -> Matrix:
        """`locate` gives a file's place on this machine."""
