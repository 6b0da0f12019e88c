"""The final hidden state of every cached token, and what requests compute from those of their prompts."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from foveal.core.heads import HeadFunction, HeadInput
from foveal.core.step import (
    PAGE_TOKENS,
    Chunk,
    HeadCall,
    Pool,
    PromptLogprobs,
    RankedToken,
    Readout,
    Verdict,
    slots_of,
)
from foveal.layers.decoder import Decoder
from foveal.ops.backend import Backend
from foveal.worker.sampler import ranked

_LOGIT_ROWS = 96  # at a time: a row is as long as the vocabulary


class HiddenStates:
    """One more plane of each page, so that a prefix hit loses no row."""

    def __init__(self, width: int, backend: Backend, pages: int, heads: Mapping[str, HeadFunction]) -> None:
        self._ops, self._heads = backend, heads
        shape = (pages * PAGE_TOKENS, width)
        self._rows = torch.empty(shape, device=backend.device, dtype=backend.dtype)

    def write(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        slots = [slot for chunk in chunks for slot in slots_of(chunk.pages, chunk.start, chunk.end)]
        if hidden.is_cpu and hidden.dtype == torch.float32:  # see `require_finite`
            self._rows.numpy()[slots] = hidden.numpy()
        else:
            self.write_at(torch.tensor(slots, device=self._ops.device), hidden)

    def write_at(self, slots: Tensor, hidden: Tensor) -> None:
        self._rows.index_copy_(0, slots, hidden)

    def read_out(self, decoder: Decoder, chunk: Chunk, readout: Readout) -> object:
        """`chunk` is the one that ends the prompt."""
        first, end = 0, chunk.end
        if isinstance(readout, Pool) and readout.kind in ("LAST", "CLS"):
            first, end = (end - 1, end) if readout.kind == "LAST" else (0, 1)
        elif isinstance(readout, Verdict):
            first = end - 1
        states = self._ops.take_rows(self._rows, torch.tensor(slots_of(chunk.pages, first, end)))
        if isinstance(readout, Pool):
            return _pooled(states, readout)
        if isinstance(readout, Verdict):
            yes, no = decoder.verdict_logits(states, readout.yes, readout.no).cpu()
            return torch.sigmoid(yes - no)
        if isinstance(readout, PromptLogprobs):
            return self._logprobs(decoder, states, readout)
        return self._call_head(decoder, states, readout)

    def _logprobs(self, decoder: Decoder, states: Tensor, readout: PromptLogprobs) -> list[list[RankedToken]]:
        rows: list[list[RankedToken]] = []
        for first in range(0, len(states) - 1, _LOGIT_ROWS):
            next_ids = readout.token_ids[first + 1 : first + 1 + _LOGIT_ROWS]
            logits = decoder.logits(states[first : first + len(next_ids)])
            rows += ranked(logits.float(), next_ids, readout.likeliest)
        return rows

    def _call_head(self, decoder: Decoder, states: Tensor, call: HeadCall) -> Tensor:
        def output_embeddings(token_ids: Sequence[int]) -> Tensor:
            return decoder.output_embeddings(torch.as_tensor(token_ids, dtype=torch.int64).cpu()).float()

        token_ids = torch.tensor(call.token_ids, device=states.device)
        try:
            output = self._heads[call.name](
                HeadInput(states.float(), token_ids, call.media, output_embeddings)
            )
        except (Exception, SystemExit) as error:
            raise RuntimeError(f"the head {call.name!r} raised {error!r}") from error
        if not isinstance(output, Tensor):
            raise TypeError(f"the head {call.name!r} gave a {type(output).__name__}, not a tensor")
        return output.detach().to("cpu", copy=True)


def _pooled(states: Tensor, pool: Pool) -> Tensor:
    """In NumPy, whose sums do not depend on the number of threads."""
    values = states[:, : pool.dimensions].float().cpu().numpy()
    if pool.kind != "ALL":
        values = values.mean(axis=0, dtype=np.float64)
    if pool.normalize:
        values = values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-12)
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
