"""Records work on fixed buffers once, and replays it as one launch."""

import gc
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from foveal.utils.notices import notice_once

_ONE_CAPTURE = threading.Lock()  # PyTorch allows one at a time in a process


class Graphs:
    """All share one pool for their activations, so work must leave its result in a buffer of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._replays: dict[Hashable, Callable[[], None]] = {}
        self._pool: Any = None  # the first graph's

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """`key` must cover all that `work` takes from Python, shapes included. No graph is ever dropped."""
        if key in self._replays:
            self._replays[key]()
            return
        work()  # which also compiles its kernels: that cannot be recorded
        try:
            self._replays[key] = self._record(work)
        except RuntimeError as error:
            self._replays[key] = work
            cause = str(error).partition("\n")[0]
            notice_once(f"A CUDA graph could not be captured, so its steps run eagerly: {cause}")

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._device.type != "cuda":  # like a graph, it repeats what it was first given
            return work
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        # The outer stream is restored even if the capture ends in an error, which PyTorch's own is not.
        with _ONE_CAPTURE, torch.cuda.device(self._device), torch.cuda.stream(stream), ExitStack() as stack:
            if gc.isenabled():  # collecting another engine's graph would break this capture
                gc.disable()
                stack.callback(gc.enable)
            with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                work()
        self._pool = graph.pool()
        return graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
