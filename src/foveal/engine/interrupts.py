"""Keeps Ctrl-C out of bookkeeping that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def critical_section() -> Iterator[None]:
    """A SIGINT within the block is handled at its end, so that the engine is usable afterwards."""
    handler = signal.getsignal(signal.SIGINT)
    # Python runs handlers on the main thread only.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    postponed = []
    signal.signal(signal.SIGINT, lambda *arguments: postponed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if postponed:
            handler(*postponed[0])
