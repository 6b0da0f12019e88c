"""Runs a job's rows on one engine in this process, or on replicas under Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from anyio.from_thread import start_blocking_portal

from foveal.batch.rows import Row, number_of
from foveal.cluster.placement import anchored, anchored_options, replica_resources
from foveal.distributed.ray_cluster import connected
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.engine.aio.memory_budget import MAX_DECODED_AHEAD
from foveal.errors import EngineError
from foveal.options.engine import EngineConfig
from foveal.server.protocol.wire import Json

_MAX_BYTES = 256 * 2**20  # of the lines in progress, which may have their media inline


class Worker(ABC):
    """Owns an engine, and is safe from any thread. Rows that wait are decoded while the model runs."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        with ExitStack() as stack:
            stack.callback(llm.close)
            self._portal = stack.enter_context(start_blocking_portal())
            stack.callback(self._portal.call, self._portal.stop, True)  # cancels the rows in progress
            self._portal.call(self._check)
            self.close = stack.pop_all().close

    def submit(self, row: Row) -> Future[Json]:
        """Gives the row's record. It fails only if the engine can answer no other row either."""
        return self._portal.start_task_soon(self._record, row)

    @abstractmethod
    async def _check(self) -> None:
        """Refuses once what every row would fail on."""

    @abstractmethod
    async def _reply(self, row: Row) -> Any: ...

    async def _record(self, row: Row) -> Json:
        try:
            return row.answered(await self._reply(row))
        except Exception as error:
            if isinstance(error, EngineError) and (health_error := self._llm.health_error()):
                raise EngineError(f"{health_error} {error}") from error
            return row.failed(error)


@contextmanager
def workers(
    start: Callable[[str, Mapping[str, Any]], Worker],
    model: str,
    options: Mapping[str, Any],
    replicas: int,
    ray_address: str | None,
) -> Iterator[Callable[[Iterator[Row]], Iterator[Json]]]:
    """Gives a function from rows to their records, which come in the order in which they finish."""
    config = EngineConfig.from_options(model, options)
    rows_per_engine = config.max_num_seqs + MAX_DECODED_AHEAD
    if replicas == 1 and ray_address is None:
        finished: SimpleQueue[Future[Json]] = SimpleQueue()
        with closing(start(model, options)) as worker:
            yield partial(
                _through_window,
                size=rows_per_engine,
                submit=lambda row: worker.submit(row).add_done_callback(finished.put),
                take=lambda: finished.get().result(),
            )
        return
    with connected(ray_address):
        from foveal.cluster.spread import Spread

        resources = replica_resources(replicas, config)
        replica = partial(start, anchored(model), anchored_options(options))
        with closing(Spread(replica, replicas, rows_per_engine, resources)) as spread:
            yield partial(
                _through_window, size=replicas * rows_per_engine, submit=spread.submit, take=spread.take
            )


def _through_window(
    rows: Iterator[Row], size: int, submit: Callable[[Row], object], take: Callable[[], Json]
) -> Iterator[Json]:
    """Bounds the rows in progress, whatever the input's length. `take` waits for any row's record."""
    sizes: dict[int | None, int] = {}
    while True:
        while len(sizes) < size and sum(sizes.values()) < _MAX_BYTES and (row := next(rows, None)):
            sizes[row.number] = row.size
            submit(row)
        if not sizes:
            return
        record = take()
        del sizes[number_of(record)]
        yield record
