"""The parent of local ranks. It imports torch once, forks them, and ends all if one or the engine goes."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from foveal.distributed.rank import Rank

_CHECK_SECONDS = 0.5


def supervise(folder: str, lifeline: Connection, *lines: Connection) -> None:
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
