"""The program of a decoder's process, and the messages between it and `children.py`. It needs no torch."""

import io
import os
import pickle
import resource
import socket
import sys
import threading
import time
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

from foveal.errors import FovealError
from foveal.media.blobs import Blob, Window
from foveal.media.errors import LibraryError
from foveal.utils.shortages import shortage_behind

_BLOCK_BYTES = 2**16
_CHECK_SECONDS = 0.5


def send(line: socket.socket, message: object) -> None:
    """The two ends speak strictly in turns. With this protocol, neither makes a copy of an array."""
    with line.makefile("wb") as file:
        pickle.dump(message, file, protocol=5)


def receive(line: socket.socket) -> Any:
    with line.makefile("rb") as file:
        return pickle.load(file)


class _ParentsBlob(Blob):
    """Bytes that stay in the parent, which sends the parts that are read."""

    def __init__(self, line: socket.socket, size: int) -> None:
        self._line, self.size = line, size

    def open(self) -> BinaryIO:
        return io.BufferedReader(Window(self._read_at, self.size), _BLOCK_BYTES)

    def _read_at(self, offset: int, count: int) -> bytes:
        send(self._line, ("read", (offset, count)))
        data: bytes = receive(self._line)
        return data


def _answer(line: socket.socket) -> None:
    function, blob, arguments = receive(line)
    send(line, ("ready", None))  # All is imported, so the time from here on is the work's own.
    receive(line)
    reply: tuple[str, object]
    try:
        result = function(blob if isinstance(blob, Blob) else _ParentsBlob(line, blob), *arguments)
        if isinstance(result, Generator):
            _relay(result, line)
            result = None
        reply = "return", result
    except Exception as error:
        # Neither a library's own errors nor an error's cause survive pickling.
        text = "".join(traceback.format_exception_only(error)).strip()
        kind = "lacks memory" if shortage_behind(error) == "memory" else "raise"
        reply = kind, error if isinstance(error, FovealError) else LibraryError(text)
    send(line, reply)


def _relay(items: Generator[object], line: socket.socket) -> None:
    """One at a time, for as long as the parent asks for more."""
    with closing(items):
        for item in items:
            send(line, ("yield", item))
            if not receive(line):
                return


def _end_with(parent: int) -> None:
    """A busy child does not see its line close, and the line stays open if the parent had forked."""
    while os.getppid() == parent:
        time.sleep(_CHECK_SECONDS)
    os._exit(0)


def _serve(descriptor: int, parent: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # If Linux runs out of memory, it should end this process and not the engine.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    line = socket.socket(fileno=descriptor)
    line.setblocking(True)
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # the parent has gone
        while True:
            _answer(line)
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
