"""Runs the workloads, with the engines taking turns so that all meet the same machine."""

import multiprocessing
import random
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from foveal.bench.inputs import Inputs
from foveal.bench.workloads import WORKLOADS, Figure, Question, Work
from foveal.errors import ConfigError
from foveal.utils.notices import logger
from foveal.utils.progress import progress

# Each is imported only in its own process.
_ENGINES = {"foveal": "own:Foveal", "transformers": "reference:Transformers", "peer": "peer:Peer"}
_engine: Any  # of this process
_Result = TypeVar("_Result")


class Start(NamedTuple):
    seconds: float  # from a new process to a first answer, imports included
    peak_bytes: int
    modalities: frozenset[str]


class Limits(NamedTuple):
    instruction_set: str
    threads: int
    operations: float  # int16, a second
    bytes_read: float  # from memory, a second


@dataclass
class Results:
    limits: Limits | None
    starts: dict[str, Start] = field(default_factory=dict)  # by engine, foveal first
    figures: dict[str, dict[str, list[Figure]]] = field(default_factory=dict)  # by workload and engine
    photo_peak_bytes: dict[str, int] = field(default_factory=dict)


class EngineProcess:
    """An engine in a process of its own, so that its memory and its threads are its own."""

    def __init__(self, name: str, kind: str, source: str, options: Mapping[str, Any]) -> None:
        self.name, self.is_local, self.is_foveal = name, kind != "peer", kind == "foveal"
        self._arguments = (kind, source, options) if self.is_local else (kind, source)
        # Ctrl-C reaches this process too, and should end it at once, without a traceback.
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))

    def start(self) -> Start:
        began = time.perf_counter()
        modalities = self.call(_start, *self._arguments)
        return Start(time.perf_counter() - began, self.call(_peak_bytes), modalities)

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return self._pool.submit(function, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start(kind: str, *arguments: object) -> frozenset[str]:
    global _engine
    _engine = resolve_name(f"foveal.bench.{_ENGINES[kind]}")(*arguments)
    _engine.ask([Question("Hello", tokens=2)])
    return frozenset(_engine.modalities if kind == "foveal" else ())


def _run(workload: str, inputs: Inputs) -> Figure:
    return WORKLOADS[workload].run(_engine, inputs)


def _last_work() -> Work | None:
    work: Work | None = _engine.last_work()
    return work


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_workloads(
    engines: Sequence[EngineProcess],
    only: Sequence[str],
    repeats: int,
    inputs_for: Callable[[int], Inputs],
    native: bool,
) -> Results:
    starts = {engine.name: engine.start() for engine in engines}
    modalities = starts[engines[0].name].modalities
    possible = [name for name, workload in WORKLOADS.items() if workload.needs in (None, *modalities)]
    if impossible := [name for name in only if name not in possible]:
        raise ConfigError(f"This model cannot run {', '.join(impossible)}.")
    names = [name for name in possible if name in only or not (only or WORKLOADS[name].on_request)]
    names = [name for name in names if all(WORKLOADS[other].twin != name for other in names)]
    local = {engine.name: starts[engine.name] for engine in engines if engine.is_local}
    results = Results(_measured_limits() if native else None, local)

    for name in progress(
        "run", shown=True, iterable=[name for name in names for _ in range(repeats)], leave=False
    ):
        figures = results.figures.setdefault(name, {engine.name: [] for engine in engines})
        inputs = inputs_for(random.getrandbits(64))  # each process gets its own copy
        for engine in engines:
            figures[engine.name].append(engine.call(_run, name, inputs))
            if name == "photo" and engine.is_local:
                results.photo_peak_bytes.setdefault(engine.name, engine.call(_peak_bytes))
            if twin := WORKLOADS[name].twin:
                figure = engine.call(_run, twin, inputs) if engine.is_foveal else figures[engine.name][-1]
                results.figures.setdefault(twin, {}).setdefault(engine.name, []).append(figure)
        # After the memory has been read, as counting takes some. Drafts make the least work unknown.
        if results.limits and not WORKLOADS[name].drafts:
            own = figures[engines[0].name]
            own[-1] = own[-1]._replace(work=engines[0].call(_last_work))
        _compare_prompts(WORKLOADS[name].twin or name, results)
    if (before := results.limits) and (after := _measured_limits()):  # the machine may have been busy once
        results.limits = after._replace(
            operations=max(before.operations, after.operations),
            bytes_read=max(before.bytes_read, after.bytes_read),
        )
    return results


def _compare_prompts(workload: str, results: Results) -> None:
    lengths = {who: runs[-1].timing.prompt_tokens for who, runs in results.figures[workload].items()}
    if len(set(lengths.values())) > 1:
        logger.warning("%s: the prompts differ in length: %s", workload, lengths)


def _measured_limits() -> Limits | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_limits).result()


def _limits() -> Limits | None:
    from foveal.ops.cpu_backend import CpuBackend
    from foveal.ops.selection import select_backend
    from foveal.utils.platform import fit_threads_to_cores

    fit_threads_to_cores()
    backend = select_backend("cpu", "auto")
    return Limits(backend.name, *backend.measure_limits()) if isinstance(backend, CpuBackend) else None
