"""Runs steps on a device that works while Python goes on: one copy up, one copy down, and no wait between."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from foveal.core.heads import HeadFunction
from foveal.core.step import PAGE_TOKENS, Chunk, Step, StepResult, slots_of
from foveal.models.family import Model
from foveal.ops.backend import Backend, Batch
from foveal.ops.cuda.layout import Layout, lay_out
from foveal.ops.cuda.transfers import Arrays, Download, upload
from foveal.worker.adapted_models import Rebuild
from foveal.worker.cuda_sampler import SamplingBatch
from foveal.worker.model_runner import ModelRunner, positions_of, rows_to_sample, sequences_of, unit_indices


class CudaRunner(ModelRunner):
    """Token ids are two more planes of each page: the token at a slot, and the one sampled after it.

    So penalties need no history from the host, and a step can follow one whose tokens it has yet to see.
    """

    extra_page_bytes = 2 * PAGE_TOKENS * torch.int64.itemsize

    def __init__(
        self,
        model: Model,
        backend: Backend,
        pages: int,
        heads: Mapping[str, HeadFunction],
        rebuild: Rebuild,
        states: int = 0,
    ) -> None:
        super().__init__(model, backend, pages, heads, rebuild, states)
        self._tokens, self._next_tokens = torch.zeros(
            2, pages * PAGE_TOKENS, dtype=torch.int64, device=backend.device
        )
        self._attention_heads = {spec.heads for spec in model.decoder.attention_specs}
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
        sampled = [chunk for chunk in chunks if chunk.metadata]
        sampler = SamplingBatch(
            [row for chunk in sampled for row in chunk.to_sample()], self._decoder.config.vocab_size
        )
        given = upload(self._arrays(chunks) | sampler.arrays, self._ops.device)
        token_ids = given["token_ids"]
        if "ahead" in given:
            token_ids.index_copy_(0, given["ahead"][0], self._next_tokens.index_select(0, given["ahead"][1]))
        hidden = self._hidden_states_from(chunks, given)
        slots = given["slots"][: len(hidden)].long()
        self._tokens.index_copy_(0, slots, token_ids)
        self._states.write_at(slots, hidden)

        outcome = {"largest_state": hidden.abs().amax(dim=1)}  # not finite if any is not
        if sampled:
            last = self._ops.take_rows(hidden, given["sampled"])
            outcome |= sampler.choose(self._logits(sampled, last), given, self._tokens)
            self._next_tokens.index_copy_(0, slots.index_select(0, given["sampled"]), outcome["tokens"])
            if any(chunk.metadata and chunk.metadata.sampling.keeps_states for chunk in sampled):
                outcome["states"] = last
        self._unread.append(partial(_read, result, chunks, sampler, Download(outcome)))

    def _arrays(self, chunks: Sequence[Chunk]) -> Arrays:
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        arrays = self._batch_arrays(chunks) | {
            "token_ids": np.array([token_id for chunk in chunks for token_id in chunk.token_ids], np.int64),
            "sampled": np.array(rows_to_sample(chunks), np.int64),
        }
        if any(chunk.unit_rows for chunk in chunks):
            arrays["unit_rows"] = unit_indices(chunks).numpy()
        ahead = [  # the row, and the slot before its own
            (end - 1, *slots_of(chunk.pages, chunk.start - 1, chunk.start))
            for chunk, end in zip(chunks, ends, strict=True)
            if chunk.metadata and chunk.metadata.is_ahead
        ]
        return arrays | ({"ahead": np.array(ahead, np.int64).T} if ahead else {})

    def _batch_arrays(self, chunks: Sequence[Chunk]) -> Arrays:
        return lay_out(*sequences_of(chunks), *self._attention_heads) | {"positions": positions_of(chunks)}

    def _hidden_states_from(self, chunks: Sequence[Chunk], given: Mapping[str, Tensor]) -> Tensor:
        x = self._token_rows(chunks, given["token_ids"])
        deepstack = self._place_units(chunks, x, given["unit_rows"]) if "unit_rows" in given else None
        return self._through_layers(chunks, x, deepstack, self._batch_from(given))

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        return self._batch_from(upload(self._batch_arrays(chunks), self._ops.device))

    def _batch_from(self, given: Mapping[str, Tensor]) -> Batch:
        return Batch.of(self._decoder.rotations(given["positions"]), layout=Layout.of(given))


def _read(result: StepResult, chunks: Sequence[Chunk], sampler: SamplingBatch, download: Download) -> None:
    outcome = download.wait()
    firsts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks[:-1])]
    are_finite = np.logical_and.reduceat(np.isfinite(outcome["largest_state"]), firsts)
    causes = {
        chunk.sequence_id: "the model's output is not finite"
        for chunk, is_finite in zip(chunks, are_finite, strict=True)
        if not is_finite
    }
    rows = enumerate(sampler.read(outcome) if "tokens" in outcome else ())
    for chunk in chunks:
        if chunk.metadata is None:
            continue
        samples = []
        for row, chosen in islice(rows, 1 + len(chunk.drafts)):
            if isinstance(chosen, str):
                causes.setdefault(chunk.sequence_id, chosen)
            elif chunk.metadata.sampling.keeps_states:
                samples.append(chosen._replace(state=torch.tensor(outcome["states"][row])))
            else:
                samples.append(chosen)
        result.samples[chunk.sequence_id] = chunk.kept(samples)
    result.failed_sequences |= {key: f"Generation failed: {cause}" for key, cause in causes.items()}
