"""The output file, which only ever grows by whole rows and so is the record of what is done."""

import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from foveal.batch.rows import number_of
from foveal.batch.state import VERSION, State
from foveal.errors import ConfigError
from foveal.server.protocol.wire import Json
from foveal.utils.files import Readers, beside, no_wider_than
from foveal.utils.notices import logger

_SYNC_SECONDS = 1.0  # a kill loses nothing in any case; this bounds what a power cut makes us do again
# Some readers end a line at the first three, and UTF-8 has no lone surrogates.
_MUST_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_PENDING, _ANSWERED, _FAILED = range(3)
_REVISED = " revised"


class JournalBusyError(ConfigError):
    """Another run holds the journal's lock."""


class Journal:
    """Holds a lock on the file, which the system drops when the process ends, however it ends."""

    def __init__(self, path: Path) -> None:
        self._name, self._given, self._path = path, path.absolute(), path.resolve()
        self._state_path = beside(self._path, ".state")
        self.list_path = beside(self._path, ".state.files")
        self._marks = bytearray()  # by row number
        self._synced = time.monotonic()
        self.written = self.failed = 0
        self._asked_mode: int | None = None
        self._is_new = not path.exists()
        if not (self._is_new or path.is_file()):
            raise ConfigError(f"The output {path} must be a regular file, since a job resumes from it.")
        self._file = self._locked(self._path)
        self._wrote_state, self._length = False, self._size()
        try:
            self.earlier = self._job_to_resume()
        except BaseException:
            self.close()
            raise

    def begin(self, state: State, last_number: int, retry_failed: bool) -> None:
        self._marks, self._state = bytearray(last_number + 1), self.earlier or state
        if self.earlier is None:
            os.close(self._replace(self._state_path, [state.encoded()]))
            self._wrote_state = True
            return
        if differences := self.earlier.differences(state):
            raise self.refusal("; ".join(differences))
        self._recover()
        if retry_failed and self.failed:
            self.drop(lambda record: record["error"] is not None)

    def restrict(self, sources: Iterable[Readers | None]) -> None:
        """Keeps the job's files from those who may not read what it is made from."""
        status = os.fstat(self._file)
        if (mode := no_wider_than(sources, status)) in (stat.S_IMODE(status.st_mode), self._asked_mode):
            return
        self._asked_mode = mode
        try:
            os.fchmod(self._file, mode)
        except PermissionError:  # It is another user's, or on a disk that has no permissions.
            logger.warning("%s cannot be kept from those who may not read the input.", self._name)
            return
        if self._is_new and not self._length:  # Whoever has opened it meanwhile keeps an empty file.
            self._rewrite([])
        for path in (self._state_path, self.list_path):
            if (self.earlier or self._wrote_state) and path.exists():
                with path.open("rb") as lines:
                    os.close(self._replace(path, lines))

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"Cannot resume {self._name}: {reason}. Choose another output for a new job.")

    def earlier_list(self) -> Iterator[bytes]:
        """The lines that `save_list` was last given for the job to resume, if any."""
        with suppress(FileNotFoundError), self.list_path.open("rb") as file:
            if self.earlier and file.readline() == _list_heading(self.earlier):
                yield from file

    def save_list(self, lines: Iterable[bytes]) -> None:
        os.close(self._replace(self.list_path, chain([_list_heading(self._state)], lines)))

    def mark_revised(self) -> None:
        """The rows no longer follow from the first input alone, so the job cannot resume without its list."""
        if not (digest := self._state.input_digest).endswith(_REVISED):
            self._state = replace(self._state, input_digest=digest + _REVISED)
            os.close(self._replace(self._state_path, [self._state.encoded()]))

    @property
    def version(self) -> int:
        """Of the job to resume, or of a new one."""
        return self.earlier.version if self.earlier else VERSION

    def is_done(self, number: int) -> bool:
        return self._marks[number] != _PENDING

    def append(self, record: Json) -> None:
        number = number_of(record)
        assert number is not None and not self.is_done(number), record["id"]  # noqa: PT018
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
        line = _MUST_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
        self._check_undisturbed()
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
        self._length += len(line)
        self._check_undisturbed()
        self._mark(number, record)

    def drop(self, is_unwanted: Callable[[Json], bool]) -> int:
        """So that a row which runs again still appears once. Returns how many there were."""
        before = self.written
        for record in filter(is_unwanted, self.records()):
            self._marks[number_of(record) or 0] = _PENDING
            self.written, self.failed = self.written - 1, self.failed - (record["error"] is not None)
        if self.written < before:
            self._rewrite(line for line in self._lines() if self.is_done(number_of(_parsed(line)) or 0))
        return before - self.written

    def confirm(self) -> None:
        """Before success is reported: every row that was counted is on the disk, under the output's name."""
        os.fsync(self._file)
        self._check_undisturbed()

    def records(self) -> Iterator[Json]:
        return (_parsed(line) for line in self._lines() if line.strip())

    def close(self) -> None:
        try:
            # A job that never began leaves nothing behind.
            if self._is_new and not self._size() and _is_open_as(self._file, self._path):
                if self._wrote_state:
                    self._state_path.unlink(missing_ok=True)
                    self.list_path.unlink(missing_ok=True)
                self._path.unlink(missing_ok=True)
            os.fsync(self._file)
        finally:
            os.close(self._file)

    def _check_undisturbed(self) -> None:
        """The lock keeps out only other jobs. An editor may put a copy in the file's place, or rewrite it."""
        if not (_is_open_as(self._file, self._given) and self._size() == self._length):
            raise ConfigError(
                f"{self._name} was changed, replaced or removed while the job was writing it. "
                "The same command runs the rows that it lacks."
            )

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
                self._length -= len(line)
                os.ftruncate(self._file, self._length)
                logger.info("The last line of %s was cut short, so its row runs again.", self._name)
            elif number and number < len(self._marks) and not self.is_done(number):
                self._mark(number, record)
            elif line.strip():
                raise ConfigError(
                    f"Cannot resume {self._name}: line {place} is damaged, repeated or from another job. "
                    "Delete that line; any row that is then missing runs again."
                )

    def _lines(self) -> Iterator[bytes]:
        with open(self._file, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def _size(self) -> int:
        return os.fstat(self._file).st_size

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        self._check_undisturbed()
        old, self._file = self._file, self._replace(self._path, lines)
        os.close(old)
        self._length = self._size()

    def _replace(self, path: Path, lines: Iterable[bytes]) -> int:
        """All at once or not at all. The new file is locked before it has its name."""
        draft = beside(path, ".foveal-draft", prefix=".")
        draft.unlink(missing_ok=True)  # A crash may have left one, and a link must not be followed.
        descriptor = self._locked(draft, os.O_EXCL, 0o600)
        try:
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

    def _locked(self, path: Path, flags: int = 0, mode: int = 0o666) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | flags, mode)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_open_as(descriptor, path):  # unless its holder just replaced it
                return descriptor
        os.close(descriptor)
        raise JournalBusyError(f"Another run is writing {self._name}.")


def _is_open_as(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def _list_heading(state: State) -> bytes:
    return b'{"input_digest": "%s"}\n' % state.input_digest.removesuffix(_REVISED).encode()


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
