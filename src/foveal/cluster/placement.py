"""What a replica of a server or a job is given: its share of the cluster, and paths that it can find."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from foveal.errors import ConfigError
from foveal.ops.selection import resolved_device
from foveal.options.engine import EngineConfig
from foveal.utils.notices import logger
from foveal.utils.platform import usable_cores

_PATH_OPTIONS = ("tokenizer", "mmproj", "chat_template", "allowed_local_media_path")


def cores_each(machines: Sequence[float], replicas: int) -> float:
    """The most whole cores that each replica can have within one machine, or else a part of one."""
    for cores in range(int(max(machines)), 0, -1):
        if sum(machine // cores for machine in machines) >= replicas:
            return cores
    per_core = -(-replicas // max(1, sum(map(int, machines))))
    return 100 // per_core / 100


def replica_resources(replicas: int, config: EngineConfig) -> dict[str, float]:
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    machines = [node["Resources"].get("CPU", 0) for node in nodes]
    if [node["NodeManagerHostname"] for node in nodes] == [socket.gethostname()]:
        machines = [min(*machines, usable_cores(), torch.get_num_threads())]
    if not any(machines):
        raise ConfigError("This Ray cluster has no CPUs to run replicas on.")
    if config.device.startswith("cuda:"):
        raise ConfigError(f"Ray gives each replica a GPU, so --device must be cuda, not {config.device}.")
    gpus = int(resolved_device(config.device) == "cuda")
    found = sum(node["Resources"].get("GPU", 0) for node in nodes)
    if gpus * replicas > found:
        raise ConfigError(f"--data-parallel-size {replicas} needs {gpus * replicas} GPUs; Ray has {found:g}.")
    cores, free = cores_each(machines, replicas), ray.available_resources()
    if cores * replicas > free.get("CPU", 0) or gpus * replicas > free.get("GPU", 0):
        logger.warning("Other work holds part of the cluster. Each replica waits for %g CPUs.", cores)
    return {"num_cpus": cores, "num_gpus": gpus}


def anchored(name: str) -> str:
    """A replica has another working directory. What is no path here may be a hub name, or a template."""
    with suppress(OSError, ValueError):
        folder = name.rpartition(":")[0]  # before a GGUF type
        if Path(name).exists() or (folder and Path(folder).is_dir()):
            return str(Path(name).absolute())
    return name


def anchored_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, **{name: anchored(options[name]) for name in _PATH_OPTIONS if options.get(name)}}
