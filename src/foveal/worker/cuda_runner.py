"""Runs steps on a device that works while Python goes on: one copy up, one copy down, and no wait between."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from foveal.heads import HeadFunction
from foveal.models.family import Model
from foveal.ops.backend import Backend, Batch
from foveal.ops.cuda.layout import Layout, lay_out
from foveal.ops.cuda.transfers import Arrays, Download, upload
from foveal.step import PAGE_TOKENS, Chunk, Step, StepResult, slots_of
from foveal.worker.cuda_sampler import SamplingBatch
from foveal.worker.model_runner import ModelRunner, positions_of, unit_indices


class CudaRunner(ModelRunner):
    """Token ids are two more planes of each page: the token at a slot, and the one drawn after it.

    So penalties need no history from the host, and a step can follow one whose tokens it has yet to see.
    """

    extra_page_bytes = 2 * PAGE_TOKENS * torch.int64.itemsize

    def __init__(self, model: Model, backend: Backend, pages: int, heads: Mapping[str, HeadFunction]) -> None:
        super().__init__(model, backend, pages, heads)
        self._tokens, self._drawn = torch.zeros(
            2, pages * PAGE_TOKENS, dtype=torch.int64, device=backend.device
        )
        self._unread: list[Callable[[], None]] = []

    def execute(self, step: Step) -> StepResult:
        return self.launch(step)()

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Gives a function, to be called once, that waits for the result."""
        self._unread = []
        result, unread = super().execute(step), self._unread

        def finish() -> StepResult:
            for read in unread:
                read()
            return result

        return finish

    def _decode(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        drawing = [chunk for chunk in chunks if chunk.metadata]
        draws = SamplingBatch(drawing, self._decoder.config.vocab_size)
        given = upload(self._arrays(chunks) | draws.arrays, self._ops.device)
        token_ids = given["token_ids"]
        if "ahead" in given:
            token_ids.index_copy_(0, given["ahead"][0], self._drawn.index_select(0, given["ahead"][1]))
        hidden = self._hidden_states_from(chunks, given)
        slots = given["slots"][: len(hidden)].long()
        self._tokens.index_copy_(0, slots, token_ids)
        self._states.write_at(slots, hidden)

        outcome = {"largest_state": hidden.abs().amax(dim=1)}  # not finite if any is not
        if drawing:
            last = self._ops.take_rows(hidden, given["drawing"])
            outcome |= draws.choose(self._logits(drawing, last), given, self._tokens)
            self._drawn.index_copy_(0, slots.index_select(0, given["drawing"]), outcome["tokens"])
            if any(chunk.metadata and chunk.metadata.sampling.keeps_states for chunk in drawing):
                outcome["states"] = last
        self._unread.append(partial(_read, result, chunks, draws, Download(outcome)))

    def _arrays(self, chunks: Sequence[Chunk]) -> Arrays:
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        arrays = self._layout_arrays(chunks) | {
            "token_ids": np.array([token_id for chunk in chunks for token_id in chunk.token_ids], np.int64),
            "positions": positions_of(chunks),
            "drawing": np.array(
                [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.metadata], np.int64
            ),
        }
        if any(chunk.unit_rows for chunk in chunks):
            arrays["unit_rows"] = unit_indices(chunks).numpy()
        ahead = [  # the row, and the slot before its own
            (end - 1, *slots_of(chunk.pages, chunk.start - 1, chunk.start))
            for chunk, end in zip(chunks, ends, strict=True)
            if chunk.metadata and chunk.metadata.is_ahead
        ]
        return arrays | ({"ahead": np.array(ahead, np.int64).T} if ahead else {})

    def _layout_arrays(self, chunks: Sequence[Chunk]) -> Arrays:
        starts, counts = [chunk.start for chunk in chunks], [len(chunk.token_ids) for chunk in chunks]
        return lay_out(starts, counts, [chunk.pages for chunk in chunks], self._decoder.own_heads)

    def _hidden_states_from(self, chunks: Sequence[Chunk], given: Mapping[str, Tensor]) -> Tensor:
        x = self._decoder.embed(given["token_ids"])
        side = self._place_units(chunks, x, given["unit_rows"]) if "unit_rows" in given else None
        return self._through_layers(chunks, x, side, self._batch_from(given))

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        arrays = self._layout_arrays(chunks) | {"positions": positions_of(chunks)}
        return self._batch_from(upload(arrays, self._ops.device))

    def _batch_from(self, given: Mapping[str, Tensor]) -> Batch:
        rotation = self._ops.rotation(given["positions"], self._decoder.config.rotary)
        return Batch((), (), (), rotation, Layout.of(given))


def _read(result: StepResult, chunks: Sequence[Chunk], draws: SamplingBatch, download: Download) -> None:
    outcome = download.wait()
    firsts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks[:-1])]
    are_finite = np.logical_and.reduceat(np.isfinite(outcome["largest_state"]), firsts)
    causes = {
        chunk.sequence_id: "the model's output is not finite"
        for chunk, is_finite in zip(chunks, are_finite, strict=True)
        if not is_finite
    }
    drawing = [(chunk.sequence_id, chunk.metadata) for chunk in chunks if chunk.metadata]
    for row, chosen in enumerate(draws.read(outcome) if drawing else ()):
        sequence_id, draw = drawing[row]
        if isinstance(chosen, str):
            causes.setdefault(sequence_id, chosen)
        elif draw.sampling.keeps_states:
            result.samples[sequence_id] = chosen._replace(state=torch.tensor(outcome["states"][row]))
        else:
            result.samples[sequence_id] = chosen
    result.failed_sequences |= {key: f"Generation failed: {cause}" for key, cause in causes.items()}
