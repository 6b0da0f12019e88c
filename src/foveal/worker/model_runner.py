"""Runs steps. A failure is confined to its request: a batch that fails is retried member by member."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from foveal.core.heads import HeadFunction
from foveal.core.step import Chunk, Sample, Step, StepResult
from foveal.core.units import Positions
from foveal.layers.decoder import Deepstack
from foveal.lora.packed import PackedAdapters
from foveal.models.family import Model
from foveal.ops.backend import Backend, Batch, CaptureError, Forward
from foveal.utils.notices import notice_once
from foveal.worker.adapted_models import AdaptedModels, Rebuild
from foveal.worker.encoder import Encoder
from foveal.worker.isolation import require_finite, together_or_singly
from foveal.worker.pooling import HiddenStates
from foveal.worker.sampler import logits_needed, sample


class ModelRunner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        pages: int,
        heads: Mapping[str, HeadFunction],
        rebuild: Rebuild,
        states: int = 0,
    ) -> None:
        self._decoder = decoder = model.decoder
        self._ops = self.backend = backend
        self._caches = decoder.new_caches(pages, states)
        self._states = HiddenStates(
            decoder.config.width, backend, pages if decoder.shard.samples else 0, heads
        )
        self._adapters, self._models = PackedAdapters(backend), AdaptedModels(model, rebuild)
        self.encoder = Encoder(self._models, backend, self._adapters)
        self._forward: Forward = partial(decoder.forward, caches=self._caches)
        if backend.captures and decoder.shard.tensor_size == 1:  # a recording cannot stop for other ranks
            inputs = [decoder.layer_inputs.width] * decoder.own_depth if decoder.layer_inputs else []
            try:
                self._forward = backend.capture(
                    self._forward, decoder.config.width, decoder.rotary_tables, inputs
                )
            except CaptureError as refusal:
                notice_once(f"{refusal} So the decoder runs op by op, as it does with enforce_eager=True.")

    @torch.no_grad()
    def execute(self, step: Step) -> StepResult:
        result = StepResult()
        self.encoder.run(step, result)
        self._run_chunks(result, sorted(step.chunks, key=_place_in_batch))
        return result

    def _run_chunks(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        for chunk, cause in together_or_singly(partial(self._decode, result), chunks):
            result.failed_sequences[chunk.sequence_id] = f"Generation failed: {cause}"
        for chunk in chunks:
            if chunk.readouts and chunk.sequence_id not in result.failed_sequences:
                for _, cause in together_or_singly(partial(self._read_out, result), [chunk]):
                    result.failed_sequences[chunk.sequence_id] = f"Reading the hidden states failed: {cause}"

    def _decode(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        """Safe to repeat: it writes only slots that the scheduler has yet to count as computed."""
        hidden = self._hidden_states(chunks)
        require_finite(hidden, "the model's output")  # or its pages would be cached
        self._states.write(chunks, hidden)

        sampled, rows = [chunk for chunk in chunks if chunk.metadata], rows_to_sample(chunks)
        if not sampled:
            return
        if len(rows) < len(hidden):
            hidden = self._ops.take_rows(hidden, torch.tensor(rows))
        logits, first = self._logits(sampled, hidden, logits_needed(sampled)), 0

        def sample_row(row: int, chunk: Chunk) -> Sample:
            assert chunk.metadata
            chosen = sample(logits[row], chunk.metadata)
            if chunk.metadata.sampling.keeps_states:
                return chosen._replace(state=hidden[row].to("cpu", torch.float32, copy=True))
            return chosen

        for chunk in sampled:
            result.samples[chunk.sequence_id] = chunk.kept(map(sample_row, count(first), chunk.to_sample()))
            first += 1 + len(chunk.drafts)

    def _logits(self, chunks: Sequence[Chunk], rows: Tensor, best: int | None = None) -> Tensor:
        parts, end = [], 0
        for decoder, run in self._models.by_decoder(chunks):
            counts = [(chunk.adapter, 1 + len(chunk.drafts)) for chunk in run]
            first, end = end, end + sum(length for _, length in counts)
            with self._ops.adapting(self._adapters.for_rows(counts)):
                parts.append(decoder.logits(rows[first:end], best))
        return _joined(parts)

    def _token_rows(self, chunks: Sequence[Chunk], token_ids: Tensor) -> Tensor:
        parts, end = [], 0
        for decoder, run in self._models.by_decoder(chunks):
            first, end = end, end + sum(len(chunk.token_ids) for chunk in run)
            parts.append(decoder.embed(token_ids[first:end]))
        return _joined(parts)

    def _hidden_states(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._through_layers(chunks, *self._embed(chunks), self._batch(chunks))

    def _embed(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Deepstack | None]:
        x = self._token_rows(chunks, _token_ids(chunks))
        has_units = any(chunk.unit_rows for chunk in chunks)
        return x, self._place_units(chunks, x, unit_indices(chunks)) if has_units else None

    def _place_units(self, chunks: Sequence[Chunk], x: Tensor, indices: Tensor) -> Deepstack | None:
        """The units' first plane replaces their pads' embeddings in `x`."""
        pieces = (piece for chunk in chunks for piece in chunk.unit_rows)
        rows = [self.encoder.rows[digest][offset : offset + length] for digest, offset, length, _ in pieces]
        embeddings, *features = torch.cat(rows).unbind(1)
        x.index_copy_(0, indices.to(x.device), embeddings)
        return Deepstack(indices, features) if features else None

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        rotations = self._decoder.rotations(torch.from_numpy(positions_of(chunks)))
        batch = Batch.of(rotations, *sequences_of(chunks))
        if self._decoder.sees_spans:
            spans = [
                [(c.start + at, c.start + at + length) for *_, length, at in c.unit_rows] for c in chunks
            ]
            batch = replace(batch, spans=spans)
        states = [chunk.states for chunk in chunks if chunk.states]
        return replace(batch, states=states) if states else batch

    def _through_layers(
        self, chunks: Sequence[Chunk], x: Tensor, deepstack: Deepstack | None, batch: Batch
    ) -> Tensor:
        runs = self._adapters.for_rows((chunk.adapter, len(chunk.token_ids)) for chunk in chunks)
        with self._ops.adapting(runs):
            if layer_inputs := self._decoder.layer_inputs:
                batch = replace(batch, layer_inputs=layer_inputs(_token_ids(chunks), unit_indices(chunks), x))
            if deepstack is None:
                return self._forward(x, batch)
            return self._decoder.forward(x, batch, self._caches, deepstack)

    def _read_out(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            decoder = self._models.of(chunk.adapter).decoder
            with self._ops.adapting(self._adapters.for_all_rows(chunk.adapter)):
                result.readouts[chunk.sequence_id] = [
                    self._states.read_out(decoder, chunk, each) for each in chunk.readouts
                ]


def _place_in_batch(chunk: Chunk) -> tuple[bool, bytes]:
    """The rows of an adapter, and of all that share the base's head, lie together: each is read once."""
    return (bool(chunk.adapter.embeddings), chunk.adapter.digest) if chunk.adapter else (False, b"")


def _token_ids(chunks: Sequence[Chunk]) -> Tensor:
    return torch.tensor([token_id for chunk in chunks for token_id in chunk.token_ids])


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]  # which saves a copy


def sequences_of(chunks: Sequence[Chunk]) -> tuple[list[int], list[int], list[Sequence[int]]]:
    """A `Batch`'s starts, counts and pages."""
    return [c.start for c in chunks], [len(c.token_ids) for c in chunks], [c.pages for c in chunks]


def rows_to_sample(chunks: Sequence[Chunk]) -> list[int]:
    """Of a batch: the last of each sequence, and those of its drafts."""
    ends = zip(chunks, accumulate(len(chunk.token_ids) for chunk in chunks), strict=True)
    return [row for chunk, end in ends if chunk.metadata for row in range(end - 1 - len(chunk.drafts), end)]


def positions_of(chunks: Sequence[Chunk]) -> Positions:
    return np.concatenate([chunk.positions for chunk in chunks], axis=1)


def unit_indices(chunks: Sequence[Chunk]) -> Tensor:
    """The rows of a batch that come from units."""
    indices, first = [torch.arange(0)], 0
    for chunk in chunks:
        indices += [torch.arange(first + at, first + at + length) for _, _, length, at in chunk.unit_rows]
        first += len(chunk.token_ids)
    return torch.cat(indices)
