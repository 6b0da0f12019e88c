"""Runs steps. A failure is confined to its request: a batch that fails is retried member by member."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foveal.layers.decoder import SideFeatures
from foveal.models.family import Model
from foveal.notices import logger
from foveal.ops.backend import Backend, Batch, Forward
from foveal.step import Chunk, Step, StepResult
from foveal.units import Unit
from foveal.worker.sampler import sample

_Member = TypeVar("_Member")


class Runner:
    def __init__(self, model: Model, backend: Backend, pages: int, *, capture: bool = True) -> None:
        self._model, self._ops = model, backend
        config = model.decoder.config
        self._caches = [backend.new_cache(pages, config.heads) for _ in range(config.depth)]
        self._units: dict[bytes, Tensor] = {}  # [rows, planes, width], by digest
        self._forward: Forward = partial(model.decoder.forward, caches=self._caches)
        if capture:
            self._forward = backend.capture(self._forward, config.width, config.heads.dim)

    @torch.no_grad()
    def execute(self, step: Step) -> StepResult:
        result = StepResult()
        for digest in step.evict:
            self._units.pop(digest, None)
        began = time.perf_counter()
        for unit, cause in _together_or_singly(self._encode, step.encode):
            result.failed_units[unit.digest] = f"Encoding media failed: {cause}"
        result.encode_seconds = time.perf_counter() - began if step.encode else 0.0
        chunks = []
        for chunk in step.chunks:
            causes = [
                result.failed_units[r.digest] for r in chunk.unit_rows if r.digest in result.failed_units
            ]
            if causes:
                result.failed_sequences[chunk.sequence_id] = causes[0]
            else:
                chunks.append(chunk)
        for chunk, cause in _together_or_singly(partial(self._decode, result), chunks):
            result.failed_sequences[chunk.sequence_id] = f"Generation failed: {cause}"
        return result

    def _encode(self, units: Sequence[Unit]) -> None:
        model, counts = self._model, [unit.rows for unit in units]
        assert model.encode is not None
        rows, shape = model.encode(units), (sum(counts), model.planes * model.decoder.config.width)
        if rows.shape != shape:
            raise ValueError(f"the encoder gave {list(rows.shape)} in place of {list(shape)}")
        _require_finite(rows, "the encoder's output")
        for unit, own in zip(units, torch.split(rows, counts), strict=True):
            # A copy, as a slice would keep the whole batch alive.
            self._units[unit.digest] = own.clone().view(unit.rows, model.planes, -1)

    def _decode(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        """Safe to repeat: it writes only slots that the scheduler has yet to count as computed."""
        decoder, ops = self._model.decoder, self._ops
        counts = [len(chunk.token_ids) for chunk in chunks]
        ends = list(accumulate(counts))
        positions = torch.from_numpy(np.concatenate([chunk.positions for chunk in chunks], axis=1))
        rotation = ops.rotation(positions, decoder.config.rotary)
        batch = Batch([chunk.start for chunk in chunks], counts, [chunk.pages for chunk in chunks], rotation)

        x = decoder.embed(torch.tensor([token_id for chunk in chunks for token_id in chunk.token_ids]))
        side = self._place_units(x, chunks)
        hidden = self._forward(x, batch) if side is None else decoder.forward(x, batch, self._caches, side)
        _require_finite(hidden, "the model's output")  # or its pages would be cached

        draws = [
            (chunk.sequence_id, chunk.draw, end - 1)
            for chunk, end in zip(chunks, ends, strict=True)
            if chunk.draw
        ]
        if not draws:
            return
        if len(draws) < len(hidden):
            hidden = ops.take_rows(hidden, torch.tensor([row for *_, row in draws]))
        for (sequence_id, draw, _), logits in zip(draws, decoder.logits(hidden), strict=True):
            result.samples[sequence_id] = sample(logits, draw)

    def _place_units(self, x: Tensor, chunks: Sequence[Chunk]) -> SideFeatures | None:
        """Writes the units' rows over their pads' embeddings, and gathers their other planes."""
        rows, pieces, first = [], [], 0
        for chunk in chunks:
            for digest, offset, count, at in chunk.unit_rows:
                rows.append(torch.arange(first + at, first + at + count))
                pieces.append(self._units[digest][offset : offset + count])
            first += len(chunk.token_ids)
        if not rows:
            return None
        indices = torch.cat(rows)
        embeddings, *features = torch.cat(pieces).unbind(1)
        x[indices] = embeddings
        return SideFeatures(indices, features) if features else None


def _require_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise ValueError(f"{what} is not finite")


def _together_or_singly(
    work: Callable[[Sequence[_Member]], None], members: Sequence[_Member]
) -> list[tuple[_Member, str]]:
    """Gives the members that fail even alone, with the cause."""
    if not members:
        return []
    try:
        work(members)
        return []
    except Exception as error:
        logger.debug("A batch of %d failed.", len(members), exc_info=True)
        cause = str(error) or type(error).__name__
    if len(members) == 1:
        return [(members[0], cause)]
    return [failure for member in members for failure in _together_or_singly(work, [member])]
