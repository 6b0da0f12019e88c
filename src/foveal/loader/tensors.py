"""What the reader of each checkpoint format gives for a tensor."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.ops.coded import Form, Matrix, as_floats


class OpenFiles:
    """Opens each file once, and maps one tensor at a time, whose pages leave the memory when it does."""

    def __init__(self, locate: Callable[[Path], Path] = Path) -> None:
        """`locate` gives a file's place on this machine."""
        self._locate = locate
        self._files: dict[Path, BinaryIO] = {}
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)

    def mapped(self, path: Path, offset: int, size: int) -> NDArray[np.uint8]:
        """For use at once: a mapping shows later writes, and ends the process if its file is cut."""
        try:
            return np.asarray(np.memmap(self._opened(path), np.uint8, "c", offset, size))
        except ValueError as error:
            raise CheckpointError(f"{path} was cut short while it was read.") from error

    def copied(self, path: Path, offset: int, size: int) -> bytes:
        """Fewer if the file ends before them."""
        return os.pread(self._opened(path).fileno(), size, offset)

    def stamp(self, path: Path) -> tuple[int, int]:
        """Of the file that is open, which stays as it is if another takes its name."""
        status = os.fstat(self._opened(path).fileno())
        return status.st_size, status.st_mtime_ns

    def _opened(self, path: Path) -> BinaryIO:
        if path not in self._files:
            self._files[path] = self._stack.enter_context(self._locate(path).open("rb"))
        return self._files[path]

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


class FileRows:
    """A matrix that stays in its file, from which rows are read as they are needed."""

    def __init__(
        self, path: Path, offset: int, row_bytes: int, decode: Callable[[NDArray[np.uint8]], Matrix]
    ) -> None:
        self._path, self._offset, self._row_bytes, self._decode = path, offset, row_bytes, decode
        self._files = OpenFiles()
        self._stamp = self._files.stamp(path)

    def __call__(self, rows: Tensor) -> Tensor:
        distinct, places = np.unique(rows.numpy(), return_inverse=True)
        size, starts = self._row_bytes, (self._offset + distinct * self._row_bytes).tolist()
        data = bytearray().join(self._files.copied(self._path, start, size) for start in starts)
        if self._files.stamp(self._path) != self._stamp:  # afterwards, as a write may come at any time
            raise CheckpointError(
                f"The weights in {self._path.name} have changed on disk. Restart the engine."
            )
        return as_floats(self._decode(np.frombuffer(data, np.uint8).reshape(-1, size)))[places]


@runtime_checkable
class StoredByRows(Protocol):
    def rows_in_file(self) -> FileRows | None:
        """If each of its rows is one run of bytes."""
