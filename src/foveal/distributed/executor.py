"""The executor for a model that ranks hold: it turns a step into an order for each."""

import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, replace
from typing import NamedTuple

from torch import Tensor

from foveal.core.lora import Adapter
from foveal.core.step import SamplingMetadata, Step, StepResult
from foveal.core.units import Unit
from foveal.distributed.group import RankGroup, results
from foveal.distributed.rpc import AdapterChanges, Order, Reply
from foveal.errors import EngineError
from foveal.options.sampling import SamplingParams

_ENGINES_OWN = (
    "stop",
    "bad_words",
    "extra_args",
    "structured_outputs",
    "repetition_detection",
    "prediction",
    "thinking_token_budget",
)
_SAMPLERS_OWN = [field.name for field in fields(SamplingParams) if field.name not in _ENGINES_OWN]


class RankExecutor:
    def __init__(self, group: RankGroup, stages: int) -> None:
        self.depth, self.runs_ahead = stages, False
        self._group, self._sender = group, _Sender(group)
        # On a thread, so that no KeyboardInterrupt leaves a step with only some of the ranks.
        self._sending = ThreadPoolExecutor(1, "foveal-send")
        self._gathering = ThreadPoolExecutor(1, "foveal-gather")
        self._finalizer = weakref.finalize(self, group.end)

    def submit(self, step: Step) -> Future[StepResult]:
        return self._gathering.submit(_gathered, self._sending.submit(self._sender.send, step))

    def encode(self, unit: Unit) -> Tensor:
        return self._sending.submit(self._sender.encode, unit).result()

    def health_error(self) -> str | None:
        return self._group.health_error

    def close(self) -> None:
        self._finalizer()


class _Job(NamedTuple):
    rank: int
    reply: Future[Reply]

    def left_unfinished(self, digest: bytes) -> bool:
        return self.reply.done() and digest in self.reply.result().result.unfinished_units


class _Sender:
    """Knows what each rank has already, so that pixels, rows and adapters cross once."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._jobs: dict[bytes, _Job] = {}  # the latest for each unit whose rows no chunk has read yet
        self._adapters: dict[bytes, weakref.ref[Adapter]] = {}  # that the ranks hold

    def send(self, step: Step) -> list[Future[Reply]]:
        try:
            return self._send(step)
        except Exception as error:  # some ranks may have the step, and would never be in step again
            self._group.end(f"The engine has stopped: a step could not be sent to its ranks ({error!r}).")
            raise EngineError(self._group.health_error) from error

    def _send(self, step: Step) -> list[Future[Reply]]:
        adapters = self._changes([*(unit.adapter for unit in step.encode), *(c.adapter for c in step.chunks)])
        chunks = [
            replace(c, adapter=_hollow(c.adapter), metadata=c.metadata and _plain(c.metadata))
            for c in step.chunks
        ]
        unanswered = [replace(chunk, metadata=None, readouts=()) for chunk in chunks]
        last = self._group.size - 1
        orders = [
            Order(Step(step.evict, [], chunks if rank == last else unanswered, step.encode_seconds), adapters)
            for rank in range(last + 1)
        ]
        for digest in step.evict:
            self._jobs.pop(digest, None)
        for chunk in chunks:
            for digest, *_ in chunk.unit_rows:
                if (job := self._jobs.pop(digest, None)) and job.rank:
                    orders[0].rows[digest] = job.reply.result().rows[digest]
        ranks = self._divide(step.encode, orders)
        replies = [self._group.call(rank, "execute", order) for rank, order in enumerate(orders)]
        self._jobs |= {digest: _Job(rank, replies[rank]) for digest, rank in ranks.items()}
        return replies

    def encode(self, unit: Unit) -> Tensor:
        changes = self._changes([unit.adapter])
        hollow = replace(unit, adapter=_hollow(unit.adapter))
        rows: Tensor | str = self._group.call_all("encode", hollow, changes)[0]
        if isinstance(rows, str):
            raise EngineError(rows)
        return rows

    def _divide(self, units: Sequence[Unit], orders: Sequence[Order]) -> dict[bytes, int]:
        """An unfinished unit stays with its rank. The others go, dearest first, to whichever has least."""
        ranks, costs, fresh = {}, [0] * len(orders), []
        for unit in units:
            if (job := self._jobs.get(unit.digest)) and job.left_unfinished(unit.digest):
                ranks[unit.digest] = job.rank
                costs[job.rank] += unit.cost
                orders[job.rank].resume.append(unit.digest)
            else:
                fresh.append(unit)
        for unit in sorted(fresh, key=lambda unit: -unit.cost):
            ranks[unit.digest] = rank = costs.index(min(costs)) if unit.embedding is None else 0
            costs[rank] += unit.cost
            orders[rank].step.encode.append(replace(unit, adapter=_hollow(unit.adapter)))
        return ranks

    def _changes(self, used: Iterable[Adapter | None]) -> AdapterChanges:
        """Ranks drop an adapter once the engine and its requests have."""
        adapters = {adapter.digest: adapter for adapter in used if adapter}
        new = [adapter for digest, adapter in adapters.items() if digest not in self._adapters]
        self._adapters |= {digest: weakref.ref(adapter) for digest, adapter in adapters.items()}
        dropped = [digest for digest, held in self._adapters.items() if held() is None]
        for digest in dropped:
            del self._adapters[digest]
        return AdapterChanges(new, dropped)


def _hollow(adapter: Adapter | None) -> Adapter | None:
    return adapter and Adapter(adapter.digest, adapter.tower_digest, {})


def _plain(draw: SamplingMetadata) -> SamplingMetadata:
    """Without a schema, which would cross for each token, or a caller's class, which no rank could import."""
    params = object.__new__(SamplingParams)  # they have been checked
    vars(params).update({name: getattr(draw.sampling.params, name) for name in _SAMPLERS_OWN})
    return draw._replace(sampling=replace(draw.sampling, params=params))


def _gathered(sent: Future[list[Future[Reply]]]) -> StepResult:
    parts: list[StepResult] = [reply.result for reply in results(sent.result())]
    return replace(
        parts[-1],
        unfinished_units={digest for part in parts for digest in part.unfinished_units},
        failed_units={digest: cause for part in parts for digest, cause in part.failed_units.items()},
        encode_seconds=max(part.encode_seconds for part in parts),
    )
