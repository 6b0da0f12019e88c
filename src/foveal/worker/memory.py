"""How much memory this process can really still take."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from foveal.platform import cgroup_folders, read_or_empty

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
    free = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    return min([free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    for version, folder in cgroup_folders("memory", root):
        limit_file, usage_file, cache_field = _NAMES[version]
        limit, usage = (read_or_empty(folder / name) for name in (limit_file, usage_file))
        if limit.isdecimal() and usage.isdecimal():
            yield int(limit) - int(usage) + _field(folder / "memory.stat", cache_field)


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in read_or_empty(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
