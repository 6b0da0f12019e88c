"""How much memory this process can really still take."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

# For cgroups 2 and 1: the folder, the limit, the usage, and the part of that which is only file cache.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_bytes(device: torch.device, share: float = 1.0) -> int:
    """On an accelerator, what is left of `share` of its memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return int(free - total * (1 - share))
    return available_host_bytes()


def available_host_bytes(root: Path = Path("/")) -> int:
    free = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    return min([free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_field = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):  # any ancestor may set the limit
            limit, usage = (_read(folder / name).strip() for name in (limit_file, usage_file))
            if limit.isdecimal() and usage.isdecimal():
                yield int(limit) - int(usage) + _field(folder / "memory.stat", cache_field)


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
