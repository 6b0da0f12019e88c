"""Encoded bytes that can be read and hashed again and again: in memory, or in a file."""

import hashlib
import io
import os
import stat
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from foveal.errors import MediaError
from foveal.media.cancellation import check_cancelled
from foveal.media.errors import excerpt

_SETTLED_SECONDS = 3.0  # more than the coarsest file system's tick


def digest_of(*parts: object) -> bytes:
    """SHA-256 over values that cannot run together. Buffers count as they are, and the rest by their repr."""
    sha = hashlib.sha256()
    for part in parts:
        is_buffer = isinstance(part, bytes | memoryview)
        data = memoryview(part if isinstance(part, bytes | memoryview) else repr(part).encode())
        sha.update(bytes([is_buffer]) + data.nbytes.to_bytes(8, "little"))
        sha.update(data)
    return sha.digest()


class Blob(ABC):
    size: int
    _sha256: bytes | None = None

    @abstractmethod
    def open(self) -> AbstractContextManager[BinaryIO]:
        """A seekable reader of its own, at the start."""

    def read(self, count: int = -1) -> bytes:
        with self.open() as file:
            return file.read(count)

    @property
    def sha256(self) -> bytes:
        if self._sha256 is None:  # On Python 3.11, `cached_property` would make all blobs share a lock.
            self._sha256 = self._hash()
        return self._sha256

    def version(self) -> Hashable:
        """A key that changes with the bytes, and does not hold them."""
        return self.sha256

    def _hash(self) -> bytes:
        sha = hashlib.sha256()
        with self.open() as file:
            while block := file.read(2**20):
                check_cancelled()
                sha.update(block)
        return sha.digest()


class MemoryBlob(Blob):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def open(self) -> BinaryIO:
        return io.BytesIO(self._data)


@dataclass(init=False, unsafe_hash=True)
class FileBlob(Blob):
    """Holds neither bytes nor a descriptor, so that thousands can wait in a queue."""

    _path: Path
    _identity: tuple[int, ...]

    def __init__(self, resolved: Path) -> None:
        """Raises OSError unless `resolved`, which has no links left in it, is a readable regular file."""
        if not stat.S_ISREG(resolved.lstat().st_mode):
            raise OSError("not a regular file")
        self._path = resolved
        with self._open_file() as file:
            self._identity = _identity(file)
        self.size = self._identity[0]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            file = self._open_file()
        except OSError as error:
            raise self._changed() from error
        with file:
            if not self._is_as_it_was(file):
                raise self._changed()
            yield self._reader(file)
            if not self._is_as_it_was(file):
                raise self._changed()

    def _is_as_it_was(self, file: BinaryIO) -> bool:
        return _identity(file) == self._identity

    def _reader(self, file: BinaryIO) -> BinaryIO:
        return file

    def version(self) -> Hashable:
        return self.sha256 if (changed := self._settled_ctime()) is None else (self, changed)

    def _hash(self) -> bytes:
        """Once for an unchanged file."""
        return super()._hash() if (changed := self._settled_ctime()) is None else _cached_hash(self, changed)

    def _settled_ctime(self) -> int | None:
        """Unlike the time of modification, it cannot be set back. A write in its tick would go unseen."""
        with self.open() as file:
            changed = os.fstat(file.fileno()).st_ctime_ns
        return None if time.time() - changed / 1e9 < _SETTLED_SECONDS else changed

    def _open_file(self) -> BinaryIO:
        # A link or a pipe put in the file's place must neither be followed nor block.
        return os.fdopen(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")

    def _changed(self) -> MediaError:
        return MediaError(f"the file {excerpt(self._path.name)} changed or vanished after it was opened")


class GrowingFileBlob(FileBlob):
    """A recording as far as it had come. A file that is longer, and has the same bytes there, has grown."""

    def __init__(self, resolved: Path) -> None:
        super().__init__(resolved)
        with self._open_file() as file:
            self._ending = self._ending_of(file)

    def _is_as_it_was(self, file: BinaryIO) -> bool:
        size, _, *place = now = _identity(file)
        has_grown = size > self.size and tuple(place) == self._identity[2:]
        return now == self._identity or (has_grown and self._ending_of(file) == self._ending)

    def _reader(self, file: BinaryIO) -> BinaryIO:
        return start_of(file, self.size)

    def _ending_of(self, file: BinaryIO) -> int:
        return zlib.crc32(os.pread(file.fileno(), min(self.size, 4096), max(0, self.size - 4096)))


def start_of(file: BinaryIO, size: int) -> BinaryIO:
    """Its first `size` bytes, as a file."""
    return io.BufferedReader(_Start(file, size))


class Window(io.RawIOBase):
    """A file of `size` bytes, which `read_at(offset, count)` gives."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._offset = read_at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._read_at(self._offset, max(0, min(len(buffer), self._size - self._offset)))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._offset)) or b""


class _Start(Window):
    def __init__(self, file: BinaryIO, size: int) -> None:
        super().__init__(partial(read_at, file), size)
        self._file = file

    def fileno(self) -> int:
        return self._file.fileno()


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


@lru_cache(maxsize=1024)
def _cached_hash(blob: FileBlob, ctime: int) -> bytes:
    return Blob._hash(blob)


def _identity(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_dev, status.st_ino
