"""Loads a model, or one rank's share of it, onto a back end."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from foveal.core.heads import HeadFunction
from foveal.core.step import PAGE_TOKENS
from foveal.errors import CheckpointError, ConfigError
from foveal.layers.decoder_config import text_settings
from foveal.layers.shard import WHOLE, Shard
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.dry_run import SizingBackend
from foveal.loader.tensors import StoredTensor
from foveal.models.family import Family, Model
from foveal.ops.backend import Backend
from foveal.ops.cpu_backend import CpuBackend
from foveal.ops.selection import select_backend
from foveal.options.engine import EngineConfig
from foveal.prompt.processor import Processor
from foveal.utils.notices import notice_once, stages
from foveal.utils.platform import fit_threads_to_cores
from foveal.worker.adapted_models import Rebuild
from foveal.worker.cuda_runner import CudaRunner
from foveal.worker.heads import HeadSet
from foveal.worker.memory import ModelFacts, available_bytes
from foveal.worker.profile_run import working_bytes


@dataclass(frozen=True)
class Loaded:
    """A model that has no caches yet."""

    model: Model
    backend: Backend
    heads: Mapping[str, HeadFunction]
    facts: ModelFacts
    processor: Callable[[], Processor]
    rebuild: Rebuild

    def free_bytes(self, config: EngineConfig) -> int:
        """On a GPU, what is left for the caches once steps have all that they need."""
        device = self.backend.device
        working = (
            working_bytes(self.model, self.backend, self.processor(), config) if device.type == "cuda" else 0
        )
        return available_bytes(device, config.gpu_memory_utilization or 0.9) - working


def weights_of(
    tensors: Mapping[str, StoredTensor],
    family: Family,
    backend: Backend,
    shard: Shard = WHOLE,
    blank: bool = False,
) -> Weights:
    return Weights(tensors, backend, family.renames, bare=family.bare, shard=shard, blank=blank)


def dry_run(
    checkpoint: Checkpoint,
    tensors: Mapping[str, StoredTensor],
    family: Family,
    backend: Backend,
    has_heads: bool = False,
) -> int:
    """Refuses a checkpoint that does not fit its family, and gives the bytes that its matrices will take."""
    sizing = SizingBackend(backend)
    try:
        weights = weights_of(tensors, family, sizing, blank=True)
        family.model(checkpoint, weights)
        if not has_heads:  # which take their tensors later
            weights.check_all_read()
        weights.files.close()
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name} cannot be loaded. {error}") from error
    return sizing.packed_bytes


def load_model(
    checkpoint: Checkpoint,
    family: Family,
    backend: Backend,
    shard: Shard = WHOLE,
    memory_share: float = 1,
    has_heads: bool = False,
) -> tuple[Model, Weights]:
    """`memory_share` is the part of the weights that all the ranks on this back end's device hold."""
    tensors = checkpoint.tensors()
    needed = dry_run(checkpoint, tensors, family, backend, has_heads) * memory_share
    free = available_bytes(backend.device)
    if needed > free:
        raise ConfigError(
            f"{checkpoint.name} needs {needed / 1e9:.2f} GB, but only {free / 1e9:.2f} GB are free."
        )
    stages.debug("Reading the weights, which take %.2f GB on the back end %s.", needed / 1e9, backend.name)
    weights = weights_of(tensors, family, backend, shard)
    return family.model(checkpoint, weights), weights


def load(
    config: EngineConfig,
    checkpoint: Checkpoint,
    family: Family,
    head_set: HeadSet,
    shard: Shard = WHOLE,
    memory_share: float = 1,
) -> Loaded:
    fit_threads_to_cores()
    has_windows = text_settings(checkpoint.config).get("use_sliding_window")  # which the CUDA kernels lack
    backend = select_backend(
        config.device,
        config.dtype,
        config.quantization,
        has_cuda_kernels=family.has_cuda_kernels and not has_windows,
        captures=not config.enforce_eager,
    )
    backend.captures = not config.enforce_eager
    check_unchanged = checkpoint.watch_weights()
    model, weights = load_model(checkpoint, family, backend, shard, memory_share, head_set.takes_tensors)
    sites = weights.sites
    of_model = set(sites.tensors)
    heads = head_set.load(weights)
    sites.fixed_tensors |= sites.tensors.keys() - of_model
    weights.check_all_read()
    weights.files.close()
    check_unchanged()  # or some layers may be another file's
    if (missing := model.decoder.missing_head) and config.runner == "generate":
        raise CheckpointError(f"The checkpoint lacks the tensor {missing}.")
    is_embedder = config.runner == "pooling" or family.bare or not model.decoder.config.depth
    if not model.decoder.can_score and not is_embedder:
        notice_once(
            f"The checkpoint lacks the tensor {missing}, so it gives hidden states but cannot generate."
        )
    decoder, device_type = model.decoder.config, backend.device.type
    if device_type != "cuda" and config.gpu_memory_utilization is not None:
        where = "a CPU" if device_type == "cpu" else device_type
        notice_once(
            f"gpu_memory_utilization has no effect on {where}; kv_cache_memory_bytes sizes the cache."
        )
    state_bytes = decoder.width * backend.dtype.itemsize
    cache_bytes = model.decoder.page_bytes
    cache_bytes += CudaRunner.extra_page_bytes if backend.is_asynchronous else 0
    facts = ModelFacts(
        vocab_size=decoder.vocab_size,
        width=decoder.width,
        unit_width=model.planes * decoder.width,
        sites=sites,
        head_names=list(heads),
        missing_head=missing,
        device_type=device_type,
        is_native=isinstance(backend, CpuBackend),
        max_positions=decoder.max_positions,
        page_bytes=cache_bytes + (PAGE_TOKENS * state_bytes if shard.samples else 0),
        row_bytes=model.planes * state_bytes if model.encode else 0,
        state_bytes=model.decoder.state_bytes,
        sees_spans=model.decoder.sees_spans,
        can_score=model.decoder.can_score,
    )

    def rebuild(tensors: Mapping[str, Tensor]) -> Model:
        check_unchanged()
        with closing(weights.files):
            return family.model(checkpoint, weights.replacing(tensors))

    processor = partial(family.processor, checkpoint)
    return Loaded(model, backend, heads if shard.samples else {}, facts, processor, rebuild)
