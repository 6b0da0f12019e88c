"""Tells a lack of memory, threads or descriptors from other failures, whatever error it was wrapped in."""

import errno
import re

_BY_NUMBER = {
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
}
# PyTorch, the codecs and the loader have no type for these, and a worker sends only its error's text.
_BY_TEXT = {
    "memory": r"out of memory|(can't|cannot|unable to) allocate|allocation error|bad_alloc|MemoryError",
    "threads": r"can't start new thread",
    "file descriptors": r"too many open files",
}


def shortage_behind(error: BaseException | None) -> str | None:
    """What ran out, if that is what led to `error`."""
    if error is None:
        return None
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, OSError) and error.errno:  # its text has a path, which may say anything
        found = _BY_NUMBER.get(error.errno)
    elif isinstance(error, RuntimeError | OSError | ImportError):
        text = str(error.args[0]) if error.args else ""
        found = next((what for what, sign in _BY_TEXT.items() if re.search(sign, text, re.IGNORECASE)), None)
    else:
        found = None
    earlier = (
        error.exceptions if isinstance(error, ExceptionGroup) else [error.__cause__ or error.__context__]
    )
    return found or next(filter(None, map(shortage_behind, earlier)), None)
