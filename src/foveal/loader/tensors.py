"""What the reader of each checkpoint format gives for a tensor."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from foveal.errors import CheckpointError
from foveal.ops.coded import Form, Matrix


class OpenFiles:
    """Opens each file once, and maps one tensor at a time, whose pages leave the memory when it does."""

    def __init__(self, locate: Callable[[Path], Path] = Path) -> None:
        """`locate` gives a file's place on this machine."""
        self._locate = locate
        self._files: dict[Path, BinaryIO] = {}
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    def mapped(self, path: Path, offset: int, size: int) -> NDArray[np.uint8]:
        if path not in self._files:
            self._files[path] = self._stack.enter_context(self._locate(path).open("rb"))
        try:
            return np.asarray(np.memmap(self._files[path], np.uint8, "c", offset, size))
        except ValueError as error:
            raise CheckpointError(f"{path} was cut short while it was read.") from error

    def close(self) -> None:
        """A later read opens its file again."""
        self._files.clear()
        self._stack.close()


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

    def read(self, files: OpenFiles) -> Matrix: ...
