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
    memo_bytes: int


def plan_capacity(
    config: EngineConfig,
    *,
    max_positions: int,
    page_bytes: int,
    row_bytes: int,
    free_bytes: int,
    on_cpu: bool,
) -> Capacity:
    """`page_bytes` covers all layers; `row_bytes` is one row of an encoded unit, or 0 for a text model."""
    wanted = config.max_model_len or max_positions
    if wanted > max_positions:
        raise ConfigError(
            f"max_model_len={wanted} exceeds the model's {max_positions} positions. "
            "To go beyond its training, raise max_position_embeddings in hf_overrides."
        )
    # By default there is a unit's row for each token of the KV cache.
    with_rows = page_bytes + PAGE_TOKENS * row_bytes
    default_pages = max(0, int(free_bytes * (_CPU_CACHE_SHARE if on_cpu else 1))) // with_rows
    if on_cpu:
        default_pages = min(default_pages, max(_GB // with_rows, -(-wanted // PAGE_TOKENS)))
    pages, source = default_pages, f"The free memory ({max(0, free_bytes) / _GB:.1f} GB)"
    source += "" if on_cpu else " within gpu_memory_utilization"
    if config.kv_cache_memory_bytes is not None:
        pages, source = config.kv_cache_memory_bytes // page_bytes, "kv_cache_memory_bytes"
        if config.kv_cache_memory_bytes > free_bytes:
            raise ConfigError(f"kv_cache_memory_bytes exceeds the free memory ({free_bytes / _GB:.1f} GB).")

    max_length = min(wanted, pages * PAGE_TOKENS)
    if max_length < wanted:
        shortage = f"{source} holds a KV cache of only {max_length} tokens"
        if config.max_model_len is not None or not pages:
            raise ConfigError(f"{shortage}, but max_model_len is {wanted}.")
        notice_once(f"{shortage}, so that is the context in place of {wanted}.")

    if config.mm_processor_cache_gb is None:
        return Capacity(
            max_length, pages, default_pages * PAGE_TOKENS, min(_MEMO_BYTES, max(0, free_bytes) // 16)
        )
    half = int(config.mm_processor_cache_gb * _GB / 2)
    return Capacity(max_length, pages, half // max(1, row_bytes), half)
