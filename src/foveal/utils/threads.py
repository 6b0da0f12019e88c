"""Spreads work that releases the GIL over the cores, with threads that end when it does."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_MOST_THREADS = 8  # Beyond these, the GIL and the memory for pixels cost more than the threads gain.


def thread_count() -> int:
    import torch  # whose count the user sets; the commands' help is shown without it

    return min(_MOST_THREADS, torch.get_num_threads())


def in_threads(work: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    """Raises the first item's error, if there is any."""
    with ThreadPoolExecutor(thread_count(), "foveal-media") as pool:
        list(pool.map(work, items))
