"""Keeps Ctrl-C out of bookkeeping that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def critical_section() -> Iterator[None]:
    """A SIGINT within the block is handled at its end, so that the engine is usable afterwards."""
    # Python runs handlers on the main thread only.
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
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
