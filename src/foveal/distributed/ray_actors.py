"""Ranks as Ray actors, which Ray ends if the engine's process dies."""

import threading
from contextlib import ExitStack
from typing import NamedTuple

from foveal.distributed.rank import Rank
from foveal.distributed.ray_cluster import connected
from foveal.distributed.rpc import Placement
from foveal.errors import ConfigError, EngineError
from foveal.utils.platform import usable_cores


class _Node(NamedTuple):
    id: str
    address: str
    cores: int


class _Actor(Rank):
    def node(self) -> _Node:
        import ray

        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return _Node(ray.get_runtime_context().get_node_id(), address, usable_cores())

    def live(self) -> None:
        """Never returns, so that its failure announces the actor's death even while the engine idles."""
        threading.Event().wait()


class _SharedConnection:
    """A local Ray that one engine started lasts until the last engine on it has ended."""

    def __init__(self) -> None:
        self._users, self._stack, self._lock = 0, ExitStack(), threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(connected(None))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_CONNECTION = _SharedConnection()


class RayActors:
    """Ray is optional, and is imported only once `connected` has set it up."""

    def __init__(self, size: int, *, on_gpus: bool) -> None:
        self._on_gpus = on_gpus
        self._killed = False
        self._waiting = [threading.RLock() for _ in range(size + 1)]  # for each rank, and for a death
        with ExitStack() as stack:
            stack.enter_context(_CONNECTION)
            import ray

            if on_gpus and (count := int(ray.available_resources().get("GPU", 0))) < size:
                raise ConfigError(f"device='cuda' needs a GPU for each of {size} ranks, but Ray has {count}.")
            # They reserve no CPU, as ranks that had to wait for one would leave the others waiting too.
            actor = ray.remote(  # type: ignore[call-overload]  # its stubs lack concurrency_groups
                num_cpus=0,
                num_gpus=int(on_gpus),
                scheduling_strategy="DEFAULT" if on_gpus else "SPREAD",
                concurrency_groups={"watch": 1},
            )(_Actor)
            self._actors = [actor.remote() for _ in range(size)]
            self._lives = [each.live.options(concurrency_group="watch").remote() for each in self._actors]
            self._connection = stack.pop_all()

    def placements(self) -> list[Placement]:
        import ray.exceptions

        try:
            nodes: list[_Node] = ray.get([actor.node.remote() for actor in self._actors])
            loopback = len({node.id for node in nodes}) == 1
            host = "127.0.0.1" if loopback else nodes[0].address
            store = host, ray.get(self._actors[0].open_store.remote(host))
        except ray.exceptions.RayError as error:
            raise EngineError(f"The ranks did not start on Ray: {' '.join(str(error).split())}") from error
        placements = []
        for rank, node in enumerate(nodes):
            beside = [other for other, its in enumerate(nodes) if its.id == node.id]
            device, neighbours = ("cuda:0", [rank]) if self._on_gpus else ("cpu", beside)
            threads = max(1, node.cores // len(beside))
            placements.append(Placement(rank, device, threads, neighbours, store, loopback))
        return placements

    def call(self, rank: int, message: bytes) -> bytes:
        import ray

        with self._waiting[rank]:
            self._check_connected()
            reply: bytes = ray.get(self._actors[rank].answer.remote(message))
        return reply

    def wait_for_death(self) -> str:
        import ray

        try:
            with self._waiting[-1]:
                self._check_connected()
                [ended], _ = ray.wait(self._lives)
        except Exception as error:
            return f"the connection to Ray was lost ({error!r})"
        return f"rank {self._lives.index(ended)} has died"

    def kill(self) -> None:
        import ray

        self._killed = True
        with self._connection:
            if ray.is_initialized():  # or they have gone with it
                for actor in self._actors:
                    ray.kill(actor)
                for waiting in self._waiting:  # Ray must not shut down under a thread that waits in it
                    with waiting:
                        pass

    def _check_connected(self) -> None:
        """Or the next call would start a new Ray."""
        import ray

        if self._killed or not ray.is_initialized():
            raise ConnectionError("the ranks have left Ray")
