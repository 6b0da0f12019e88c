"""Sizes the caches and the context."""

from dataclasses import dataclass

from foveal.config import EngineConfig
from foveal.errors import ConfigError
from foveal.notices import notice_once
from foveal.step import PAGE_TOKENS

_GB = 1 << 30
_CPU_CACHE_SHARE = 0.6  # of the free memory; activations and requests' pixels need the rest
_MEMO_BYTES = 1 << 27  # the pixels of a dozen tiled photos


@dataclass(frozen=True)
class Capacity:
    max_length: int
    pages: int
    unit_rows: int  # of encoded units that are kept for later requests
    processor_cache_bytes: int


def plan_capacity(
    config: EngineConfig,
    *,
    max_positions: int,
    page_bytes: int,
    row_bytes: int,
    free_bytes: int,
    on_cuda: bool,
) -> Capacity:
    """`page_bytes` covers all layers; `row_bytes` is one row of an encoded unit, or 0 for a text model.

    `free_bytes` is the GPU's on CUDA, and the host's on any other device.
    """
    wanted = config.max_model_len or max_positions
    if wanted > max_positions:
        raise ConfigError(
            f"max_model_len={wanted} exceeds the model's {max_positions} positions. "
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
        return Capacity(max_length, pages, default_pages * PAGE_TOKENS, min(_MEMO_BYTES, free_bytes // 16))
    return Capacity(max_length, pages, half // max(1, row_bytes), half)
