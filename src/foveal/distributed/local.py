"""Ranks as processes of this machine, reached through socket pairs that have no address."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import torch

from foveal.distributed.rpc import Placement
from foveal.errors import ConfigError
from foveal.platform import usable_cores

_EXIT_SECONDS = 10.0


class LocalProcesses:
    def __init__(self, size: int, *, on_gpus: bool) -> None:
        if on_gpus and (count := torch.cuda.device_count()) < size:
            raise ConfigError(f"device='cuda' needs a GPU for each of {size} ranks, but there are {count}.")
        self._on_gpus = on_gpus
        self._folder = tempfile.mkdtemp(prefix="foveal-ranks-")
        ours, theirs = zip(*(Pipe() for _ in range(1 + size)), strict=True)
        self._lifeline: Connection = ours[0]
        self._lines: Sequence[Connection] = ours[1:]
        self._launcher = _start_launcher(self._folder, theirs)
        for end in theirs:
            end.close()

    def placements(self) -> list[Placement]:
        ranks = range(len(self._lines))
        threads = max(1, min(torch.get_num_threads(), usable_cores()) // len(ranks))
        store = f"{self._folder}/store"
        if self._on_gpus:
            return [Placement(rank, f"cuda:{rank}", threads, [rank], store, loopback=True) for rank in ranks]
        return [Placement(rank, "cpu", threads, ranks, store, loopback=True) for rank in ranks]

    def call(self, rank: int, message: bytes) -> bytes:
        self._lines[rank].send_bytes(message)
        return self._lines[rank].recv_bytes()

    def wait_for_death(self) -> str:
        try:
            return self._lifeline.recv_bytes().decode()
        except (EOFError, OSError):
            return "the ranks' launcher has ended"

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.send_bytes(b"stop")
        with suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_EXIT_SECONDS)
        if self._launcher.returncode != 0:  # it did not see its ranks out
            with suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


def _start_launcher(folder: str, ends: Sequence[Connection]) -> subprocess.Popen[bytes]:
    """A fresh interpreter: a fork would inherit threads, and multiprocessing would run the script again."""
    descriptors = [end.fileno() for end in ends]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "foveal.distributed.launcher", folder, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path or ".") for path in sys.path)},
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the engine to handle
    )
