"""The cores that this process may really use, and the control groups that limit it in a container."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from foveal.utils.notices import logger

# By cgroup version: the files that hold the processor time allowed in a period, and that period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def fit_threads_to_cores(root: Path = Path("/")) -> None:
    """Lowers PyTorch's thread count, which the kernels follow, and never raises it. PyTorch ignores quotas,
    and a thread that has no core keeps all the others waiting."""
    import torch  # The decoders' children count cores too, and start without it.

    threads, cores = torch.get_num_threads(), usable_cores(root)
    if threads > cores:
        logger.info("Using %d threads instead of %d: this process may use no more cores.", cores, threads)
        torch.set_num_threads(cores)


def usable_cores(root: Path = Path("/")) -> int:
    """A quota's fraction of a core counts as one, so that it is not left unused."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    for version, folder in cgroup_folders("cpu", root):
        fields = [field for name in _QUOTA_FILES[version] for field in read_or_empty(folder / name).split()]
        if len(fields) == 2 and all(map(str.isdecimal, fields)):  # no quota reads "max" or -1
            yield math.ceil(int(fields[0]) / int(fields[1]))


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The cgroup version and the folder of this process's group and of each above it, any of which may
    set the limit. Inside a container, some of the folders do not exist."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, f"sys/fs/cgroup/{controller}") if controllers else (2, "sys/fs/cgroup")
        own = Path(group.lstrip("/"))
        yield from ((version, root / mount / part) for part in (own, *own.parents))


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
