"""What runs in a rank's process, whether that is a local one or a Ray actor."""

import logging
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from logging.handlers import BufferingHandler

import torch
from torch import Tensor

from foveal.core.lora import Adapter
from foveal.core.step import Chunk, StepResult
from foveal.core.units import Unit
from foveal.distributed.collectives import Collectives, open_store
from foveal.distributed.rpc import AdapterChanges, Order, Placement, Reply, Report, convert_heads
from foveal.errors import EngineError, FovealError
from foveal.layers.decoder import Deepstack
from foveal.layers.shard import Shard
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.entry import find_files, open_checkpoint
from foveal.models.registry import family_of, gguf_layouts
from foveal.options.engine import EngineConfig
from foveal.utils.notices import logger
from foveal.worker.cuda_runner import CudaRunner
from foveal.worker.heads import HeadSet
from foveal.worker.loading import Loaded, load
from foveal.worker.model_runner import ModelRunner, unit_indices


class Rank:
    """The engine calls `load`, `free_bytes` and `allocate` in turn, and then the rest."""

    def __init__(self) -> None:
        self._adapters: dict[bytes, Adapter] = {}  # this rank's share of each
        self._unfinished: dict[bytes, Unit] = {}

    def answer(self, message: bytes) -> bytes:
        """From a method's name and arguments to its result, or its error."""
        try:
            method, arguments = pickle.loads(message)
            return pickle.dumps(getattr(self, method)(*arguments))
        except FovealError as error:
            return pickle.dumps(error)
        except Exception as error:
            logger.debug("A rank failed.", exc_info=True)
            return pickle.dumps(EngineError(" ".join(f"{type(error).__name__}: {error}".split())))

    def open_store(self, host: str) -> int:
        self._store = open_store(host)
        return self._store.port

    def load(
        self, config: EngineConfig, checkpoint: Checkpoint, heads: Mapping[str, bytes], placement: Placement
    ) -> Report:
        torch.set_num_threads(placement.threads)
        self._config = config = replace(config)
        config.device = placement.device
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        self._collectives = Collectives(placement, *sizes)
        self._shard = Shard(placement.rank, *sizes, self._collectives.all_reduce if sizes[0] > 1 else None)
        notices = BufferingHandler(capacity=1000)  # for the engine to give, once and to its own logger
        notices.setLevel(logging.WARNING)
        logger.handlers, logger.propagate = [notices], False
        try:
            checkpoint = _on_this_machine(checkpoint, config)
            head_set = HeadSet(convert_heads(heads, pickle.loads), checkpoint)
            family = family_of(checkpoint, head_set.architectures, config.model_impl)
            memory_share = len(placement.neighbours) / config.ranks
            self._loaded = load(config, checkpoint, family, head_set, self._shard, memory_share)
        finally:
            logger.handlers, logger.propagate = [], True
        return Report(self._loaded.facts, [record.getMessage() for record in notices.buffer])

    def free_bytes(self) -> int:
        return self._loaded.free_bytes(self._config)

    def allocate(self, pages: int, states: int) -> None:
        kind = CudaRankRunner if self._loaded.backend.is_asynchronous else RankRunner
        self._runner = kind(self._loaded, pages, states, self._collectives)

    def execute(self, order: Order) -> Reply:
        self._update(order.adapters)
        step, encoder = order.step, self._runner.encoder
        step.encode = [*(self._unfinished[digest] for digest in order.resume), *map(self._own, step.encode)]
        for chunk in step.chunks:
            chunk.adapter = chunk.adapter and self._adapters[chunk.adapter.digest]
        encoder.rows |= {digest: rows.to(self._loaded.backend.device) for digest, rows in order.rows.items()}
        result = self._runner.execute(step)
        if result.failed_sequences or result.failed_units:
            self._loaded.backend.synchronize()  # a device that has failed raises, which ends all the ranks

        for digest in (*step.evict, *(unit.digest for unit in step.encode)):
            self._unfinished.pop(digest, None)
        self._unfinished |= {
            unit.digest: unit for unit in step.encode if unit.digest in result.unfinished_units
        }
        if self._shard.embeds:
            return Reply(result, {})
        finished = [unit.digest for unit in step.encode if unit.digest not in self._unfinished]
        return Reply(result, {key: encoder.rows.pop(key).cpu() for key in finished if key in encoder.rows})

    @torch.no_grad()
    def encode(self, unit: Unit, adapters: AdapterChanges) -> Tensor | str | None:
        """Gives a failure as its message: no other rank has a part in this, so none need end."""
        self._update(adapters)
        try:
            return self._runner.encoder.encode([self._own(unit)])[0].cpu() if self._shard.embeds else None
        except EngineError as error:
            self._loaded.backend.synchronize()
            return str(error)

    def _update(self, changes: AdapterChanges) -> None:
        for digest in changes.dropped:
            del self._adapters[digest]
        for adapter in changes.new:
            updates = self._loaded.facts.sites.share_of(adapter.updates)
            self._adapters[adapter.digest] = replace(adapter, updates=updates)

    def _own(self, unit: Unit) -> Unit:
        return replace(unit, adapter=self._adapters[unit.adapter.digest]) if unit.adapter else unit


def _on_this_machine(checkpoint: Checkpoint, config: EngineConfig) -> Checkpoint:
    """A hub model is taken at the engine's commit: a branch may have moved."""
    if checkpoint.is_here:
        return checkpoint
    return open_checkpoint(config, gguf_layouts, find_files(config, checkpoint.commit))


class RankRunner(ModelRunner):
    """The first rank embeds, all run their layers in lockstep, and the last samples and reads out.

    Only that last part is retried request by request, as it involves no other rank. It is also where
    a request can be at fault: rows that are not finite pass through the layers and harm no others.
    """

    def __init__(self, loaded: Loaded, pages: int, states: int, collectives: Collectives) -> None:
        model, self._collectives = loaded.model, collectives
        self._shard = model.decoder.shard
        super().__init__(model, loaded.backend, pages, loaded.heads, loaded.rebuild, states)
        first_layer = self._shard.layers(model.decoder.config.depth).start
        self._deepstack_planes = max(0, model.planes - 1 - first_layer)  # for this stage and those after it
        self._final: dict[int, Tensor] = {}  # the step's hidden states, by sequence

    def _run_chunks(self, result: StepResult, chunks: Sequence[Chunk]) -> None:
        if not chunks:
            return
        shard = self._shard
        x, deepstack = self._embed(chunks) if shard.embeds else self._receive(chunks)
        features = deepstack.features if deepstack else ()
        if shard.embeds:
            self._send(x, features, range(1, shard.tensor_size))
        x = self._through_layers(chunks, x, deepstack, self._batch(chunks))
        if shard.stage < shard.stages - 1:
            self._send(x, features[len(self._caches) :], [shard.rank + shard.tensor_size])
        elif shard.samples:
            each = torch.split(x, [len(chunk.token_ids) for chunk in chunks])
            self._final = {chunk.sequence_id: rows for chunk, rows in zip(chunks, each, strict=True)}
            super()._run_chunks(result, chunks)
            self._final = {}

    def _hidden_states(self, chunks: Sequence[Chunk]) -> Tensor:
        return torch.cat([self._final[chunk.sequence_id] for chunk in chunks])

    def _send(self, x: Tensor, features: Sequence[Tensor], ranks: Sequence[int]) -> None:
        if ranks:
            self._collectives.send(torch.cat([x, *features]), ranks)

    def _receive(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Deepstack | None]:
        """The step gives every shape, so none is sent."""
        indices = unit_indices(chunks)
        sizes = [sum(len(chunk.token_ids) for chunk in chunks), *[len(indices)] * self._deepstack_planes]
        source = max(0, self._shard.rank - self._shard.tensor_size)
        received = self._collectives.receive(sum(sizes), self._decoder.config.width, self._ops.dtype, source)
        x, *features = torch.split(received, sizes)
        return x, Deepstack(indices, features) if features and len(indices) else None


class CudaRankRunner(RankRunner, CudaRunner):
    """A rank's part, with the sampling on its device."""

    def _hidden_states_from(self, chunks: Sequence[Chunk], given: Mapping[str, Tensor]) -> Tensor:
        return self._hidden_states(chunks)
