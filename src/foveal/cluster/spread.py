"""Spreads a stream of items over replicas of a worker, with Ray Data. Import it inside `connected`."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import pyarrow
import ray
import ray.data
import torch
from ray.data.block import BlockMetadata
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError
from ray.util.queue import Queue

from foveal.errors import EngineError, FovealError
from foveal.media.errors import excerpt

_Item = TypeVar("_Item", contravariant=True)
_Result = TypeVar("_Result")
_RETRIES = 3  # of an item whose replica died; without a bound, one that crashes replicas would do so for ever


class Worker(Protocol[_Item, _Result]):
    def submit(self, item: _Item, /) -> Future[_Result]: ...


class Spread(Generic[_Item, _Result]):
    """Items come from this process and results return to it, so the caller bounds how many are out.

    Each item is a task of its own. Ray reruns a dead replica's tasks but skips as many results as they had
    given, which would lose and repeat items of a larger task, whose results come in any order.
    """

    def __init__(
        self,
        start: Callable[[], Worker[_Item, _Result]],
        replicas: int,
        items_at_once: int,
        resources: Mapping[str, float],
    ) -> None:
        """`items_at_once` and `resources` are for each replica."""
        cores, gpus = resources["num_cpus"], resources["num_gpus"]
        pool = ray.data.ActorPoolStrategy(
            size=replicas,
            max_tasks_in_flight_per_actor=items_at_once,
            max_concurrent_calls_per_actor=items_at_once,
            enable_true_multi_threading=True,
        )
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its failures reach the caller
        self._queue = Queue(actor_options={"num_cpus": 0})
        # Ray means to drop the two retry options in 2.64, and as yet has nothing in their place.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # The feed is never retried, since the items that it took would be gone.
            items = ray.data.read_datasource(
                _Feed(self._queue), override_num_blocks=1, num_cpus=0, ray_remote_args={"max_retries": 0}
            )
            context = items.context
            context.enable_progress_bars = context.print_on_execution_start = False
            context.target_max_block_size = context.target_min_block_size = 1  # no item waits for another
            # With the default, the feed would hand over two items for each 0.1 s turn of the scheduler.
            context._max_num_blocks_in_streaming_gen_buffer = replicas * items_at_once
            results = items.map_batches(
                _Replica,
                fn_constructor_args=(start, cores),
                batch_format="pyarrow",
                compute=pool,
                num_cpus=cores,
                num_gpus=gpus,
                max_task_retries=_RETRIES,
            )
        self._tables = iter(results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))

    def submit(self, item: _Item) -> None:
        self._queue.put(pickle.dumps(item))

    def take(self) -> _Result:
        """Waits for the next result, of whichever item."""
        try:
            result: _Result | FovealError = _unpacked(next(self._tables))
        except (RayError, ExecutionTimeoutError) as error:
            raise EngineError(f"Ray could not go on: {excerpt(error, 800)}") from error
        if isinstance(result, FovealError):
            raise result
        return result

    def close(self) -> None:
        self._tables.close()
        self._queue.shutdown(force=True)


class _Feed(ray.data.Datasource):
    def __init__(self, queue: Queue) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._queue = queue

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(partial(_drain, self._queue), unknown)]


def _drain(queue: Queue) -> Iterator[pyarrow.Table]:
    while True:
        yield _table(queue.get())


class _Replica:
    def __init__(self, start: Callable[[], Worker[Any, Any]], cores: float) -> None:
        torch.set_num_threads(max(1, min(int(cores), torch.get_num_threads())))
        self._worker: Worker[Any, Any] | FovealError
        try:
            self._worker = start()
        except FovealError as error:  # raised here, it would come back buried in Ray's traceback
            self._worker = error

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        item, worker = _unpacked(table), self._worker
        try:
            result = worker if isinstance(worker, FovealError) else worker.submit(item).result()
        except FovealError as error:
            result = error
        return _table(pickle.dumps(result))


def _table(pickled: bytes) -> pyarrow.Table:
    return pyarrow.table({"pickled": [pickled]})


def _unpacked(table: pyarrow.Table) -> Any:
    (pickled,) = table["pickled"].to_pylist()
    return pickle.loads(pickled)
