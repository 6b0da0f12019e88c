"""Runs native decoders in a few child processes, so that a file that crashes one, or makes it take too
much memory or time, costs only itself."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import psutil

from foveal.errors import EngineError, MediaError
from foveal.media.blobs import Blob, FileBlob, read_at
from foveal.media.cancellation import check_cancelled, excuse_wait
from foveal.media.child import receive, send
from foveal.media.limits import DecodeClock, MediaLimits, beyond
from foveal.utils.platform import usable_cores

_MOST_CHILDREN = min(8, max(4, usable_cores() // 2))
_MAX_IDLE_BYTES = 512 * 2**20  # a child that keeps more after its work is replaced
_CHECK_SECONDS = 0.02
_SILENT_SECONDS = 120.0  # for a child's start, and within a message
_Result = TypeVar("_Result")


def call_in_child(
    function: Callable[..., _Result],
    blob: Blob,
    *arguments: object,
    limits: MediaLimits,
    work: str,
    waits: bool = True,
) -> _Result:
    """`function(blob, *arguments)`, where the function is a module's, and all else can be pickled.

    `work` is for errors, as in "drawing page 3". A `FovealError` of the function's is raised as it is.
    A document's many pages share a few children. A call that never `waits` has one at once, so that no
    photo waits for a long video; the callers' threads bound their number.
    """
    key = (blob if isinstance(blob, FileBlob) else blob.version()) if waits else None
    with (_pool if waits else _open_pool).child_for(key) as child:
        child.hand_over(function, blob, arguments)
        reply = child.go_on(blob, limits, DecodeClock(limits, work))
    result: _Result = _outcome(*reply)
    return result


def stream_from_child(
    function: Callable[..., Generator[_Result]],
    blob: Blob,
    *arguments: object,
    limits: MediaLimits,
    work: str,
) -> Iterator[_Result]:
    """As `call_in_child`, for a generator. It never waits, as its consumer may keep the child for long."""
    with _open_pool.child_for(None) as child:
        child.hand_over(function, blob, arguments)
        clock = DecodeClock(limits, work)
        while (reply := child.go_on(blob, limits, clock))[0] == "yield":
            clock.pause()
            try:
                yield reply[1]
            except GeneratorExit:
                child.stop_yielding()
                return
            clock.resume()
    _outcome(*reply)


def _outcome(kind: str, value: Any) -> Any:
    if kind != "return":
        raise value from (MemoryError() if kind == "lacks memory" else None)
    return value


class _Child:
    """A fresh interpreter: a fork would inherit threads, and multiprocessing would run the script again."""

    def __init__(self) -> None:
        self.last_input: Hashable = None
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_SILENT_SECONDS)
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "foveal.media.child", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C lets requests finish, and so must not reach it
            )

    def go_on(self, blob: Blob, limits: MediaLimits, clock: DecodeClock) -> tuple[str, Any]:
        """The child's next result. After an exception, it may still be at work."""
        work = clock.work
        try:
            send(self._line, True)
            while True:
                has_spoken = wait([self._line], _CHECK_SECONDS)
                clock.check()
                # Under a limit of the kernel's, pdfium would leave out a picture and say nothing.
                if self.memory() > (most := limits.max_decode_bytes):
                    raise beyond("max_decode_bytes", f"{work} took more than {most:,} bytes of memory")
                if has_spoken:
                    kind, value = receive(self._line)
                    if kind != "read":
                        return kind, value
                    with blob.open() as file:
                        send(self._line, read_at(file, *value))
        except (EOFError, ConnectionError, TimeoutError, pickle.UnpicklingError):
            raise MediaError(f"{work} crashed the decoder ({self.end()}); the file may be damaged") from None

    def stop_yielding(self) -> None:
        try:
            send(self._line, False)
            receive(self._line)
        except (EOFError, OSError):
            self.end()

    def hand_over(self, function: object, blob: Blob, arguments: object) -> None:
        try:
            send(self._line, (function, blob if isinstance(blob, FileBlob) else blob.size, arguments))
            latest = time.monotonic() + _SILENT_SECONDS
            while not _waiting(lambda: wait([self._line], _CHECK_SECONDS)):
                if time.monotonic() > latest:
                    raise TimeoutError
            receive(self._line)
        except (EOFError, ConnectionError, TimeoutError):
            raise EngineError(f"A decoder's process did not start ({self.end()}).") from None

    def memory(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def is_usable(self) -> bool:
        return self._process.poll() is None and self.memory() <= _MAX_IDLE_BYTES

    def end(self) -> str:
        """Says how it ended."""
        self._process.kill()
        status = self._process.wait()
        self._line.close()
        return str(signal.strsignal(-status)) if status < 0 else f"status {status}"


class _Pool:
    def __init__(self, *, is_bounded: bool) -> None:
        self._is_bounded = is_bounded
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # The children stay the parent's.
        atexit.register(self.close)

    def _forget(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[_Child] = []
        self._busy: list[Hashable] = []  # the input of each call that has a child
        self._queue: dict[object, Hashable] = {}  # and of each that waits for one, in order

    @contextmanager
    def child_for(self, key: Hashable) -> Iterator[_Child]:
        child = self._take_turn(key)
        try:
            child = _if_usable(child) or _Child()
            child.last_input = key
            yield child
        except BaseException:
            if child:
                child.end()
            raise
        finally:
            self._give_back(key, _if_usable(child))

    def close(self) -> None:
        with self._changed:
            while self._idle:
                self._idle.pop().end()

    def _take_turn(self, key: Hashable) -> _Child | None:
        """An idle child if there is one, and at best one that has this input parsed."""
        check_cancelled()
        with self._changed:
            self._queue[turn := object()] = key
            try:
                while self._next_turn() is not turn:
                    _waiting(lambda: self._changed.wait(_CHECK_SECONDS))
            finally:
                del self._queue[turn]
                self._changed.notify_all()
            self._busy.append(key)
            self._idle.sort(key=lambda child: child.last_input == key)
            return self._idle.pop() if self._idle else None

    def _next_turn(self) -> object:
        """Half of the children are kept for inputs that have none, so that a slow one holds up no other."""
        for turn, key in self._queue.items():
            most = _MOST_CHILDREN // 2 if key in self._busy else _MOST_CHILDREN
            if len(self._busy) < most or not self._is_bounded:
                return turn
        return None

    def _give_back(self, key: Hashable, child: _Child | None) -> None:
        with self._changed:
            self._busy.remove(key)
            self._idle += [child] if child else []
            if len(self._idle) > _MOST_CHILDREN:
                self._idle.pop(0).end()
            self._changed.notify_all()


def _if_usable(child: _Child | None) -> _Child | None:
    if child and not child.is_usable():
        child.end()
        return None
    return child


def _waiting(pause: Callable[[], _Result]) -> _Result:
    """Time that is not the caller's own, and so does not count against its deadline."""
    check_cancelled()
    start = time.monotonic()
    result = pause()
    excuse_wait.get()(time.monotonic() - start)
    return result


_pool, _open_pool = _Pool(is_bounded=True), _Pool(is_bounded=False)
