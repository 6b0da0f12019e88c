"""Runs the workloads, with the contestants taking turns so that all meet the same machine."""

import multiprocessing
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from foveal.bench.entrants import Entrant, Start
from foveal.bench.inputs import Inputs
from foveal.bench.workloads import WORKLOADS, Figure
from foveal.errors import ConfigError
from foveal.notices import logger


class Limits(NamedTuple):
    instruction_set: str
    threads: int
    operations: float  # int16, a second
    bytes_read: float  # from memory, a second


@dataclass
class Results:
    limits: Limits | None
    starts: dict[str, Start] = field(default_factory=dict)  # by entrant, foveal first
    figures: dict[str, dict[str, list[Figure]]] = field(default_factory=dict)  # by workload and entrant
    photo_peak_bytes: dict[str, int] = field(default_factory=dict)


def race(
    entrants: Sequence[Entrant],
    only: Sequence[str],
    repeats: int,
    photo: Path | None,
    photo_size: tuple[int, int],
    native: bool,
) -> Results:
    starts = {entrant.name: entrant.start() for entrant in entrants}
    modalities = starts[entrants[0].name].modalities
    possible = [name for name, workload in WORKLOADS.items() if workload.needs in (None, *modalities)]
    if impossible := [name for name in only if name not in possible]:
        raise ConfigError(f"This model cannot run {', '.join(impossible)}.")
    names = [name for name in possible if name in only or not (only or WORKLOADS[name].on_request)]
    results = Results(None, {entrant.name: starts[entrant.name] for entrant in entrants if entrant.is_local})
    results.limits = _measured_limits() if native else None

    for name, _ in tqdm(
        [(name, index) for name in names for index in range(repeats)], leave=False, disable=None
    ):
        inputs = Inputs(random.getrandbits(64), photo, photo_size)  # each process gets its own copy
        for entrant in entrants:
            results.figures.setdefault(name, {}).setdefault(entrant.name, []).append(
                entrant.run(name, inputs)
            )
            if name == "photo" and entrant.is_local:
                results.photo_peak_bytes.setdefault(entrant.name, entrant.peak_bytes())
        if results.limits:  # after the memory has been read, as counting takes some
            own = results.figures[name][entrants[0].name]
            own[-1] = own[-1]._replace(work=entrants[0].last_work())
        lengths = {who: figures[-1].timing.prompt_tokens for who, figures in results.figures[name].items()}
        if len(set(lengths.values())) > 1:
            logger.warning("%s: the prompts differ in length: %s", name, lengths)
    if (before := results.limits) and (after := _measured_limits()):  # the machine may have been busy once
        results.limits = after._replace(
            operations=max(before.operations, after.operations),
            bytes_read=max(before.bytes_read, after.bytes_read),
        )
    return results


def _measured_limits() -> Limits | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_limits).result()


def _limits() -> Limits | None:
    from foveal.ops.cpu_backend import CpuBackend
    from foveal.ops.selection import select_backend
    from foveal.platform import fit_threads_to_cores

    fit_threads_to_cores()
    backend = select_backend("cpu", "auto")
    return Limits(backend.name, *backend.measure_limits()) if isinstance(backend, CpuBackend) else None
