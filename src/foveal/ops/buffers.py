"""Memory for the CPU back end's activations."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_SMALL_BYTES = 1 << 18
_ALIGNMENT = 64
_KEPT_BYTES = 1 << 26


class BufferPool:
    """Left to malloc, a tower's large, short-lived arrays either fault in afresh for every op, or
    fragment the heap until it holds several times what is in use."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []  # the longest idle first

    def take(self, rows: int, width: int) -> NDArray[np.float32]:
        """Aligned for vector loads. It returns to the pool when the last view of it goes."""
        size = rows * width * 4
        while sum(map(len, self._free)) > max(_KEPT_BYTES, 8 * size):
            del self._free[0]
        if size <= _SMALL_BYTES:
            spare = np.empty(size + _ALIGNMENT, np.uint8)
            return np.ndarray(
                (rows, width), np.float32, spare, -spare.__array_interface__["data"][0] % _ALIGNMENT
            )
        fitting = [memory for memory in self._free if size <= len(memory) <= 2 * size]
        if fitting:
            memory = min(reversed(fitting), key=len)
            self._free.remove(memory)
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):  # only Linux has huge pages, and not in every kernel
                with suppress(OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
        flat = np.frombuffer(memory, np.float32, rows * width)  # NumPy's views all refer back to this one
        weakref.finalize(flat, self._free.append, memory)
        return flat.reshape(rows, width)
