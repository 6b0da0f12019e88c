"""The output file, which only ever grows by whole rows and so is the record of what is done."""

import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveal.batch.rows import number_of
from foveal.batch.state import VERSION, State
from foveal.errors import ConfigError
from foveal.notices import logger
from foveal.server.protocol.wire import Json

_SYNC_SECONDS = 1.0  # a kill loses nothing in any case; this bounds what a power cut makes us do again
# Some readers end a line at the first three, and UTF-8 has no lone surrogates.
_MUST_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_PENDING, _ANSWERED, _FAILED = range(3)


class Journal:
    """Holds a lock on the file, which the system drops when the process ends, however it ends."""

    def __init__(self, path: Path) -> None:
        self._name, self._path = path, path.resolve()
        self._state_path = self._path.with_name(self._path.name + ".state")
        self._marks = bytearray()  # by row number
        self._synced = time.monotonic()
        self.written = self.failed = 0
        self._is_new = not path.exists()
        if not (self._is_new or path.is_file()):
            raise ConfigError(f"The output {path} must be a regular file, since a job resumes from it.")
        self._file = self._locked(self._path)
        self._wrote_state = False
        try:
            self._earlier = self._job_to_resume()
        except BaseException:
            self.close()
            raise

    def begin(self, state: State, last_number: int, retry_failed: bool) -> None:
        self._marks = bytearray(last_number + 1)
        if self._earlier is None:
            os.close(self._replace(self._state_path, [state.encoded()]))
            self._wrote_state = True
            return
        if differences := self._earlier.differences(state):
            raise ConfigError(
                f"Cannot resume {self._name}: {'; '.join(differences)}. Choose another output for a new job."
            )
        self._recover()
        if retry_failed and self.failed:
            self._drop_failed()

    @property
    def version(self) -> int:
        """Of the job to resume, or of a new one."""
        return self._earlier.version if self._earlier else VERSION

    def is_done(self, number: int) -> bool:
        return self._marks[number] != _PENDING

    def append(self, record: Json) -> None:
        number = number_of(record)
        assert number is not None and not self.is_done(number), record["id"]  # noqa: PT018
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
        line = _MUST_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
        try:
            with open(self._file, "ab", closefd=False) as file:
                file.write(line)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file)
                self._synced = time.monotonic()
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write to {self._name}: {error.strerror}. "
                f"{self.written:,} rows are kept, and the same command resumes.",
            ) from None
        self._mark(number, record)

    def records(self) -> Iterator[Json]:
        return (_parsed(line) for line in self._lines() if line.strip())

    def close(self) -> None:
        try:
            if self._is_new and not self._size():  # a job that never began leaves nothing behind
                if self._wrote_state:
                    self._state_path.unlink(missing_ok=True)
                self._path.unlink(missing_ok=True)
            os.fsync(self._file)
        finally:
            os.close(self._file)

    def _job_to_resume(self) -> State | None:
        state = self._state_path
        if not self._size():
            if state.exists() and not State.is_remnant(state):
                raise ConfigError(
                    f"{state} is not the state of a foveal job, and a new job would replace it. "
                    "Choose another output, or remove it."
                )
            return None
        if not state.exists():
            raise ConfigError(
                f"{self._name} exists, and without {state.name} it is no job to resume. "
                "Choose another output, or remove it."
            )
        return State.read(state)

    def _mark(self, number: int, record: Json) -> None:
        self._marks[number] = _ANSWERED if record["error"] is None else _FAILED
        self.written += 1
        self.failed += record["error"] is not None

    def _recover(self) -> None:
        for place, line in enumerate(self._lines(), 1):
            record = _parsed(line)
            number = number_of(record)
            if not line.endswith(b"\n") and (number or (record is None and line[:1] in b"{\0")):
                os.ftruncate(self._file, self._size() - len(line))
                logger.info("The last line of %s was cut short, so its row runs again.", self._name)
            elif number and number < len(self._marks) and not self.is_done(number):
                self._mark(number, record)
            elif line.strip():
                raise ConfigError(
                    f"Cannot resume {self._name}: line {place} is damaged, repeated or from another job. "
                    "Delete that line; any row that is then missing runs again."
                )

    def _drop_failed(self) -> None:
        """So that a row which is retried still appears once."""
        kept = (line for line in self._lines() if line.strip() and _parsed(line)["error"] is None)
        old, self._file = self._file, self._replace(self._path, kept)
        os.close(old)
        self._marks = self._marks.replace(bytes([_FAILED]), bytes([_PENDING]))
        self.written, self.failed = self.written - self.failed, 0

    def _lines(self) -> Iterator[bytes]:
        with open(self._file, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _size(self) -> int:
        return os.fstat(self._file).st_size

    def _replace(self, path: Path, lines: Iterable[bytes]) -> int:
        """All at once or not at all. The new file is locked before it has its name."""
        draft = path.with_name(f".{path.name}.foveal-draft")
        descriptor = self._locked(draft)
        try:
            os.ftruncate(descriptor, 0)
            os.fchmod(descriptor, stat.S_IMODE(os.fstat(self._file).st_mode))
            with open(descriptor, "ab", closefd=False) as file:
                file.writelines(lines)
            os.fsync(descriptor)
            draft.replace(path)
        except BaseException:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        with suppress(OSError):  # not every file system can sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return descriptor

    def _locked(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # unless its holder just replaced it
                return descriptor
        os.close(descriptor)
        raise ConfigError(f"Another run is writing {self._name}.")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
