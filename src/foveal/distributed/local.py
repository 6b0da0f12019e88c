"""Ranks as processes of this machine, reached through socket pairs that have no address."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait

import torch

from foveal.distributed.rank import Rank
from foveal.distributed.rpc import Placement
from foveal.errors import ConfigError
from foveal.utils.platform import usable_cores

_EXIT_SECONDS = 10.0
_CHECK_SECONDS = 0.5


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
        [sys.executable, "-P", "-m", __name__, folder, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path or ".") for path in sys.path)},
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the engine to handle
    )


def supervise(folder: str, lifeline: Connection, *lines: Connection) -> None:
    """The launcher: it imports torch once, forks the ranks, and ends all if one or the engine goes."""
    engine, forking = os.getppid(), multiprocessing.get_context("fork")
    ranks = [
        forking.Process(target=_serve, args=(line, [end for end in (lifeline, *lines) if end is not line]))
        for line in lines
    ]
    for rank, line in zip(ranks, lines, strict=True):
        rank.start()
        line.close()
    # The lifeline stays open after the engine's death if the engine had forked.
    watched: list[Connection | int] = [lifeline, *(rank.sentinel for rank in ranks)]
    while not (ready := wait(watched, _CHECK_SECONDS)) and os.getppid() == engine:
        pass
    dead = next((index for index, rank in enumerate(ranks) if rank.sentinel in ready), None)
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()
    shutil.rmtree(folder, ignore_errors=True)
    if dead is not None:
        code = ranks[dead].exitcode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        with suppress(OSError):
            lifeline.send_bytes(f"rank {dead} {how}".encode())


def _serve(line: Connection, others: Sequence[Connection]) -> None:
    for end in others:
        end.close()
    rank = Rank()
    with suppress(EOFError, ConnectionError):  # the engine has gone
        while True:
            line.send_bytes(rank.answer(line.recv_bytes()))


if __name__ == "__main__":
    supervise(sys.argv[1], *(Connection(int(descriptor)) for descriptor in sys.argv[2:]))
    os._exit(0)  # tearing torch down would keep `close` waiting
