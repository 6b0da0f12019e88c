"""A forked child has none of its parent's threads. An engine there works without them, or says it cannot."""

import ctypes
import os
import sys
import threading
from weakref import WeakSet

import torch

from foveal.errors import EngineError

_OMP_PAUSE_SOFT = 1
_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)  # PyTorch has loaded it
_guards: "WeakSet[ForkGuard]" = WeakSet()


class ForkGuard:
    was_ever_made = False

    def __init__(self, *, survives: bool) -> None:
        """An engine does not survive a fork if it needs threads, a GPU or ranks of its own."""
        self.survives, self.is_lost = survives, False
        self.call_lock = threading.RLock()  # whoever else holds it at a fork is part way through a call
        _guards.add(self)
        ForkGuard.was_ever_made = True

    def check(self) -> None:
        if self.is_lost:
            raise EngineError(
                "This engine cannot be used in a forked process. Make one in the child, "
                'or start processes with multiprocessing.get_context("spawn").'
            )


def _before_fork() -> None:
    """GNU OpenMP would wait for ever for this thread's helpers. Once ended, they start again when needed."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)


def _in_child() -> None:
    if ForkGuard.was_ever_made and not _pause_openmp and sys.platform == "linux":
        torch.set_num_threads(1)  # before OpenMP 5, no more are safe
    for guard in _guards:
        if guard.survives and guard.call_lock.acquire(blocking=False):
            guard.call_lock.release()
        else:
            guard.is_lost = True


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
