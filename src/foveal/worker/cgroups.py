"""Finds the control groups that limit this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path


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
