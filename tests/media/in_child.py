"""What the tests have a decoder's process do. Each function takes a blob first."""

import os
import sys
import time

from foveal.errors import MediaError
from foveal.media.errors import blaming_input


def pid(blob):
    return os.getpid()


def part(blob, offset, count):
    with blob.open() as file:
        file.seek(offset)
        return file.read(count)


def modules(blob):
    import foveal.media.pdf_page  # noqa: F401

    return set(sys.modules)


def hold(blob, folder):
    """Leaves its id in the folder, and works until there is a file `go`."""
    (folder / str(os.getpid())).touch()
    while not (folder / "go").exists():
        time.sleep(0.01)


def pids(blob):
    while True:
        yield os.getpid()


def lack_memory(blob):
    with blaming_input("cannot decode it"):
        raise MemoryError


def crash(blob):
    os.abort()


def refuse(blob):
    raise MediaError("not this one", "pages", limit="max_pages")


def break_down(blob):
    raise KeyError("lost")
