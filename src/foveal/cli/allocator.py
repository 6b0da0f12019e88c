"""Keeps a server's freed memory from piling up in glibc's malloc.

The settings hold for the whole process, so the command chooses them and the library does not.
"""

import ctypes
import os
import platform

# By environment variable: mallopt's number for it, and its value.
# With a heap each, every thread of a pool would keep its largest image or reply. The GIL leaves little
# to contend for one heap.
_ONE_HEAP = {"MALLOC_ARENA_MAX": (-8, 1)}
# Larger blocks return to the system when freed. Left alone, these rise to 32 and 64 MiB.
_LOW_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": (-3, 4 << 20), "MALLOC_TRIM_THRESHOLD_": (-1, 8 << 20)}


def tune_allocator(dtype: str | None) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    # In float32, PyTorch allocates every activation, and faulting each in afresh costs a third more time.
    settings = _ONE_HEAP if dtype == "float32" else _ONE_HEAP | _LOW_THRESHOLDS
    for name, (parameter, value) in settings.items():
        if name not in os.environ:
            ctypes.CDLL(None).mallopt(parameter, value)
            os.environ[name] = str(value)  # for ranks and replicas
