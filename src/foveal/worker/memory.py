"""Memory: how much is free, what the weights will take, and how the caches share the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from foveal.core.step import PAGE_TOKENS
from foveal.errors import ConfigError
from foveal.lora.sites import Sites
from foveal.options.engine import EngineConfig
from foveal.utils.notices import notice_once
from foveal.utils.platform import cgroup_folders, read_or_empty

_GB = 1 << 30
_CPU_CACHE_SHARE = 0.6  # of the free memory; activations and requests' pixels need the rest
_MEMO_BYTES = 1 << 27  # the pixels of a dozen tiled photos
_FEWEST_STATES = 4  # for one sequence, with a snapshot or two
# By cgroup version: the limit, the usage, and the part of that which is only file cache.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def available_bytes(device: torch.device, share: float = 1.0) -> int:
    """On CUDA, what is left of `share` of its memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the driver counts what PyTorch keeps for reuse as taken
        free, total = torch.cuda.mem_get_info(device)
        return int(free - total * (1 - share))
    return available_host_bytes()


def available_host_bytes(root: Path = Path("/")) -> int:
    import psutil  # only here, as a GPU's engine does without it

    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    for version, folder in cgroup_folders("memory", root):
        limit_file, usage_file, cache_field = _NAMES[version]
        limit, usage = (read_or_empty(folder / name) for name in (limit_file, usage_file))
        if limit.isdecimal() and usage.isdecimal():
            yield int(limit) - int(usage) + _field(folder / "memory.stat", cache_field)


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in read_or_empty(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


@dataclass(frozen=True)
class ModelFacts:
    """What the engine needs to know of a model, which may live in other processes."""

    vocab_size: int
    width: int
    unit_width: int  # of a unit's row, with all its planes
    sites: Sites
    head_names: Sequence[str]
    missing_head: str | None  # the tensor without which the model cannot generate
    device_type: str
    max_positions: int
    page_bytes: int  # of all the layers in this process
    row_bytes: int  # of an encoded unit, or 0 for a text model
    is_native: bool = False  # whether it runs on the CPU kernels, which give the same bits in any batch
    state_bytes: int = 0  # of one recurrent state, in all the layers in this process
    sees_spans: bool = False  # whether an image's tokens see its later ones
    can_score: bool = True

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"


@dataclass(frozen=True)
class Capacity:
    max_length: int
    pages: int
    unit_rows: int  # of encoded units that are kept for later requests
    processor_cache_bytes: int
    states: int = 0  # slots for recurrent states


def plan_capacity(config: EngineConfig, facts: ModelFacts, free_bytes: int) -> Capacity:
    """`free_bytes` is the GPU's on CUDA, and the host's on any other device."""
    page_bytes, row_bytes, on_cuda = facts.page_bytes, facts.row_bytes, facts.device_type == "cuda"
    wanted = config.max_model_len or facts.max_positions
    if wanted > facts.max_positions:
        raise ConfigError(
            f"max_model_len={wanted} exceeds the model's {facts.max_positions} positions. "
            "To go beyond its training, raise max_position_embeddings in hf_overrides."
        )
    free_bytes, kv_bytes = max(0, free_bytes), config.kv_cache_memory_bytes
    half = int((config.mm_processor_cache_gb or 0) * _GB / 2)
    media_bytes = (half if on_cuda else 2 * half) if row_bytes else 0  # pixels stay on the host
    given = {"kv_cache_memory_bytes": kv_bytes or 0, "mm_processor_cache_gb": media_bytes}
    if sum(given.values()) > free_bytes:
        names = " with ".join(name for name, size in given.items() if size)
        raise ConfigError(f"{names} exceeds the free memory ({free_bytes / _GB:.1f} GB).")
    # A cache without a given size gets what the given sizes leave.
    room = int((free_bytes - sum(given.values())) * (1 if on_cuda else _CPU_CACHE_SHARE))
    states = _state_slots(config, facts, room if kv_bytes is None else kv_bytes)
    if kv_bytes is None:
        room -= states * facts.state_bytes
    else:
        kv_bytes -= states * facts.state_bytes

    # By default there is a unit's row for each token of the KV cache.
    with_rows = page_bytes + PAGE_TOKENS * row_bytes
    sizes_rows = config.mm_processor_cache_gb is None
    each = (page_bytes if kv_bytes is None else 0) + (PAGE_TOKENS * row_bytes if sizes_rows else 0)
    most = free_bytes // page_bytes if on_cuda else max(_GB // with_rows, -(-wanted // PAGE_TOKENS))
    default_pages = min(most, room // max(1, each))
    pages, source = default_pages, f"The free memory ({free_bytes / _GB:.1f} GB)"
    source += " within gpu_memory_utilization" if on_cuda else ""
    source += ", less mm_processor_cache_gb," if media_bytes else ""
    if kv_bytes is not None:
        pages, source = kv_bytes // page_bytes, "kv_cache_memory_bytes"

    max_length = min(wanted, pages * PAGE_TOKENS)
    if max_length < wanted:
        shortage = f"{source} holds a KV cache of only {max_length} tokens"
        if config.max_model_len is not None or not pages:
            raise ConfigError(f"{shortage}, but max_model_len is {wanted}.")
        notice_once(f"{shortage}, so that is the context in place of {wanted}.")

    if sizes_rows:
        return Capacity(
            max_length, pages, default_pages * PAGE_TOKENS, min(_MEMO_BYTES, free_bytes // 16), states
        )
    return Capacity(max_length, pages, half // max(1, row_bytes), half, states)


def _state_slots(config: EngineConfig, facts: ModelFacts, cache_bytes: int) -> int:
    """Recurrent states take up to half of the KV cache's memory."""
    if not facts.state_bytes:
        return 0
    if cache_bytes < 2 * _FEWEST_STATES * facts.state_bytes:
        source = "The free memory" if config.kv_cache_memory_bytes is None else "kv_cache_memory_bytes"
        raise ConfigError(
            f"{source} leaves {cache_bytes:,} bytes for the KV cache, but with this model's recurrent states "
            f"it needs {2 * _FEWEST_STATES * facts.state_bytes:,}."
        )
    slots = min(cache_bytes // 2 // facts.state_bytes, 3 * config.max_num_seqs + 256)
    if config.kv_cache_memory_bytes is None and facts.device_type != "cuda":
        return min(slots, max(16, _GB // facts.state_bytes))
    return slots
