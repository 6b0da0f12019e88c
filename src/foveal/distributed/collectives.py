"""Moves activations between ranks, over torch.distributed. Only raw tensors cross its sockets."""

import os
import socket
import sys
from collections.abc import Iterable
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from foveal.distributed.rpc import Placement

# A rank waits for whole steps of the stage before it. A death is noticed by the engine, not by this.
_PATIENCE = timedelta(hours=1)


def open_store(host: str) -> TCPStore:
    """Left to itself, a store would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Collectives:
    def __init__(self, placement: Placement, tensor_size: int, stages: int) -> None:
        self._rank, self._device = placement.rank, torch.device(placement.device)
        if placement.loopback:
            interface = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        if on_gpu := self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        size, where = tensor_size * stages, placement.store
        store = FileStore(where, size) if isinstance(where, str) else TCPStore(*where)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=self._rank, world_size=size, timeout=_PATIENCE
        )
        by_stage = [list(range(first, first + tensor_size)) for first in range(0, size, tensor_size)]
        self._stage = by_stage[self._rank // tensor_size]
        self._nccl_group: Any = None
        if on_gpu:  # every rank must help to make every group
            groups = [distributed.new_group(ranks, _PATIENCE) for ranks in by_stage]
            self._nccl_group = groups[self._rank // tensor_size]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums over this stage's ranks.

        gloo's own sum takes an order that depends on a value's place in the batch. Adding whole tensors
        in the order of their ranks keeps results independent of batches and chunks.
        """
        if self._nccl_group is not None:
            distributed.all_reduce(x, group=self._nccl_group)
            return x
        parts = {rank: x if rank == self._rank else torch.empty_like(x) for rank in self._stage}
        others = [rank for rank in self._stage if rank != self._rank]
        receipts = [distributed.irecv(parts[rank], rank) for rank in others]
        self.send(x, others)
        _wait(receipts)
        return reduce(torch.add, parts.values())

    def send(self, x: Tensor, ranks: Iterable[int]) -> None:
        _wait([distributed.isend(x, rank) for rank in ranks])

    def receive(self, rows: int, width: int, dtype: torch.dtype, rank: int) -> Tensor:
        x = torch.empty(rows, width, dtype=dtype, device=self._device)
        distributed.recv(x, rank)
        return x


def _wait(transfers: Iterable[distributed.Work | None]) -> None:
    for transfer in transfers:
        assert transfer is not None
        transfer.wait()
