"""Encodes units and keeps their rows. A job that runs out of time is resumed in the next step."""

import time
from collections.abc import Sequence
from itertools import groupby

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from foveal.core.step import Step, StepResult
from foveal.core.units import Unit
from foveal.errors import EngineError
from foveal.lora.packed import PackedAdapters
from foveal.ops.backend import Backend
from foveal.worker.adapted_models import AdaptedModels
from foveal.worker.isolation import require_finite, together_or_singly

_FAILED = "Encoding media failed"


class Encoder:
    def __init__(self, models: AdaptedModels, backend: Backend, adapters: PackedAdapters) -> None:
        self.rows: dict[bytes, Tensor] = {}  # [rows, planes, width], by digest
        self._models, self._ops, self._adapters = models, backend, adapters
        self._paused: tuple[Sequence[Unit], greenlet] | None = None

    def run(self, step: Step, result: StepResult) -> None:
        for digest in step.evict:
            self.rows.pop(digest, None)
        began, todo = time.perf_counter(), {unit.digest: unit for unit in step.encode}
        deadline = began + step.encode_seconds if step.encode_seconds else None
        jobs: list[tuple[Sequence[Unit], greenlet | None]] = []
        paused, self._paused = self._paused, None
        if paused and todo.keys() >= {unit.digest for unit in paused[0]}:
            jobs.append(paused)
            for unit in paused[0]:
                del todo[unit.digest]
        elif paused and (todo or any(unit.digest in step.evict for unit in paused[0])):
            paused[1].throw()  # its request has gone
        else:  # a step that was planned while the job's own was in flight
            self._paused = paused
        jobs += [(list(units), None) for _, units in groupby(todo.values(), key=_kind)]

        for units, coroutine in jobs:
            failures = None if self._paused else self._advance(units, coroutine, deadline)
            if failures is None:
                result.unfinished_units.update(unit.digest for unit in units)
            else:
                result.failed_units |= {unit.digest: f"{_FAILED}: {cause}" for unit, cause in failures}
        result.encode_seconds = time.perf_counter() - began if jobs else 0.0

    def encode(self, units: Sequence[Unit]) -> Sequence[Tensor]:
        """[rows, planes, width] for each, outside any step and any cache."""
        try:
            with self._ops.adapting(self._adapters.for_all_rows(units[0].adapter)):
                return self._compute(units)
        except Exception as error:
            raise EngineError(f"{_FAILED}: {str(error) or type(error).__name__}") from error

    def close(self) -> None:
        """Unwinds a paused job, whose frames hold the model and are hidden from the cycle collector."""
        paused, self._paused = self._paused, None
        if paused:
            paused[1].throw()

    def _advance(
        self, units: Sequence[Unit], coroutine: greenlet | None, deadline: float | None
    ) -> list[tuple[Unit, str]] | None:
        """Gives the failures once the job is done. A coroutine lets a family's plain code stop part way."""
        step_loop = getcurrent()

        def pause_if_late() -> None:
            if deadline is not None and time.perf_counter() > deadline:
                step_loop.switch(None)

        def work() -> list[tuple[Unit, str]]:
            return together_or_singly(self._store, units)

        with (
            self._ops.adapting(self._adapters.for_all_rows(units[0].adapter)),
            self._ops.pausing(pause_if_late),
        ):
            if coroutine is None and deadline is None:
                return work()
            coroutine = coroutine or greenlet(work)
            failures: list[tuple[Unit, str]] | None = coroutine.switch()
        if failures is None:
            self._paused = units, coroutine
        return failures

    def _store(self, units: Sequence[Unit]) -> None:
        self.rows.update(zip((unit.digest for unit in units), self._compute(units), strict=True))

    def _compute(self, units: Sequence[Unit]) -> list[Tensor]:
        model, ops, counts = self._models.of(units[0].adapter), self._ops, [unit.rows for unit in units]
        assert model.encode is not None
        if units[0].embedding is None:
            rows = model.encode(units)
        else:
            rows = torch.cat([torch.tensor(unit.embedding) for unit in units]).to(ops.device, ops.dtype)
        if rows.shape != (shape := (sum(counts), model.planes * model.decoder.config.width)):
            raise ValueError(f"the encoder gave {list(rows.shape)} in place of {list(shape)}")
        require_finite(rows, "the encoder's output")
        # Copies, as a slice would keep the whole batch alive.
        return [own.clone().view(len(own), model.planes, -1) for own in torch.split(rows, counts)]


def _kind(unit: Unit) -> tuple[bytes, bool]:
    """Units of one kind can be encoded together."""
    return unit.adapter.tower_digest if unit.adapter else b"", unit.embedding is None
