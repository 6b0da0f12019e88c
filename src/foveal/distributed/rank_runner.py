"""Runs one rank's part of a step's chunks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveal.distributed.collectives import Collectives
from foveal.layers.decoder import Deepstack
from foveal.step import Chunk, StepResult
from foveal.worker.cuda_runner import CudaRunner
from foveal.worker.loading import Loaded
from foveal.worker.model_runner import ModelRunner, unit_indices


class RankRunner(ModelRunner):
    """The first rank embeds, all run their layers in lockstep, and the last samples and reads out.

    Only that last part is retried request by request, as it involves no other rank. It is also where
    a request can be at fault: rows that are not finite pass through the layers and harm no others.
    """

    def __init__(self, loaded: Loaded, pages: int, peers: Collectives) -> None:
        model, self._peers = loaded.model, peers
        self._shard = model.decoder.shard
        super().__init__(model, loaded.backend, pages, loaded.heads)
        first_layer = self._shard.layers(model.decoder.config.depth).start
        self._side_planes = max(0, model.planes - 1 - first_layer)  # for this stage and those after it
        self._final: dict[int, Tensor] = {}  # the step's hidden states, by sequence

    def _run_chunks(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        shard = self._shard
        x, side = self._embed(chunks) if shard.embeds else self._receive(chunks)
        features = side.features if side else ()
        if shard.embeds:
            self._send(x, features, range(1, shard.tensor_size))
        x = self._through_layers(chunks, x, side, self._batch(chunks))
        if shard.stage < shard.stages - 1:
            self._send(x, features[self._decoder.own_depth :], [shard.rank + shard.tensor_size])
        elif shard.samples:
            each = torch.split(x, [len(chunk.token_ids) for chunk in chunks])
            self._final = {chunk.sequence_id: rows for chunk, rows in zip(chunks, each, strict=True)}
            super()._run_chunks(result, chunks)
            self._final = {}

    def _hidden_states(self, chunks: Sequence[Chunk]) -> Tensor:
        return torch.cat([self._final[chunk.sequence_id] for chunk in chunks])

    def _send(self, x: Tensor, features: Sequence[Tensor], ranks: Sequence[int]) -> None:
        if ranks:
            self._peers.send(torch.cat([x, *features]), ranks)

    def _receive(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Deepstack | None]:
        """The step gives every shape, so none is sent."""
        indices = unit_indices(chunks)
        sizes = [sum(len(chunk.token_ids) for chunk in chunks), *[len(indices)] * self._side_planes]
        source = max(0, self._shard.rank - self._shard.tensor_size)
        received = self._peers.receive(sum(sizes), self._decoder.config.width, self._ops.dtype, source)
        x, *features = torch.split(received, sizes)
        return x, Deepstack(indices, features) if features and len(indices) else None


class CudaRankRunner(RankRunner, CudaRunner):
    """A rank's part, with the sampling on its device."""

    def _hidden_states_from(self, chunks: Sequence[Chunk], given: Mapping[str, Tensor]) -> Tensor:
        return self._hidden_states(chunks)
