"""Predicts the speed on many cores from the real time of every task on one. Its figures are simulated.

python -m benchmarks.cores photo decode1 [--model MODEL] [--cores 8 16 64] [--bandwidth GB_PER_S]

For each count, the engine is built for that many threads and its kernels are rehearsed: the threads take
turns on one core, and each task is timed. Each loop is then played back side by side, with the kernels' own
rule for stealing and a cost for the barrier. All that runs outside the kernels counts as serial.

It leaves out what shared caches, clock speeds and the distance between NUMA nodes would change.
"""

import argparse
import heapq
import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median
from unittest import mock

import torch

from foveal.bench.inputs import Inputs
from foveal.bench.own import Foveal
from foveal.bench.workloads import WORKLOADS
from foveal.ops import _native

# Assumptions, in seconds: moving a cache line between cores, and waking a team for a call from Python.
LINE_TRANSFER, WAKING = 100e-9, 20e-6
GROUP_THREADS = 8  # that share a counter at a barrier
RUN = _native.Program.run


def barrier_seconds(cores: int) -> float:
    """At worst, a group's threads arrive one behind another, and then the groups do."""
    return (
        0
        if cores == 1
        else (min(cores, GROUP_THREADS) + math.ceil(cores / GROUP_THREADS) + 1) * LINE_TRANSFER
    )


def loop_seconds(members: Sequence[Sequence[float]]) -> float:
    """Each member has its time before the loop, and then its tasks' times."""
    cores, shares = len(members), [deque(times[1:]) for times in members]
    neighbours = min(cores - 1, max(0, sum(map(len, shares)) - 1) // cores)
    # A share's first task also readies its inputs, which a thief must then do again.
    set_ups = [max(0, share[0] - median(share)) if share else 0 for share in shares]
    clocks = [(times[0], member, 0, True) for member, times in enumerate(members)]
    heapq.heapify(clocks)
    end = 0.0
    while clocks:
        clock, member, turn, is_ready = heapq.heappop(clocks)
        owner = (member + turn) % cores
        if shares[owner]:
            clock += shares[owner].popleft() + (0 if is_ready else set_ups[owner])
            heapq.heappush(clocks, (clock, member, turn, True))
        elif turn < neighbours:
            heapq.heappush(clocks, (clock + LINE_TRANSFER, member, turn + 1, False))
        else:
            end = max(end, clock)
    return end + barrier_seconds(cores)


def serial_seconds(engine: Foveal, workload: str, inputs: Inputs) -> float:
    """What a workload takes outside the kernels, which run on one thread for this."""
    inside = []

    def run(program, rows, sequences, adapters, _):
        began = time.perf_counter()
        RUN(program, rows, sequences, adapters, 1)
        inside.append(time.perf_counter() - began)

    with mock.patch.object(_native.Program, "run", run):
        return WORKLOADS[workload].run(engine, inputs).timing.last_token - sum(inside)


def kernel_seconds(engine: Foveal, workload: str, inputs: Inputs) -> float:
    """An interrupt or a page fault in one task would count for the whole team.

    So each call counts as the median of those with the same loops and about the same work.
    """
    calls = defaultdict(list)

    def run(program, rows, sequences, adapters, cores):
        rehearsal = _native.Rehearsal()
        RUN(program, rows, sequences, adapters, cores, rehearsal)
        loops = rehearsal.loops
        work = sum(sum(times) for members in loops for times in members)
        shape = rows, round(math.log2(work)), *(sum(map(len, members)) for members in loops)
        calls[shape].append(sum(map(loop_seconds, loops)) + (WAKING if cores > 1 else 0))

    with mock.patch.object(_native.Program, "run", run):
        WORKLOADS[workload].run(engine, inputs)
    return sum(median(alike) * len(alike) for alike in calls.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=["photo", "prefill", "decode1", "decode16"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokenizer", help="the checkpoint that a GGUF file was made from")
    parser.add_argument("--quantization")
    parser.add_argument("--cores", nargs="+", type=int, default=[8, 16, 64])
    parser.add_argument("--bandwidth", type=float, default=200, help="of the memory, in GB/s")
    arguments = parser.parse_args()
    options = {"tokenizer": arguments.tokenizer, "quantization": arguments.quantization}
    options["speculative_config"] = {"num_speculative_tokens": 0}

    print(f"| Workload | Cores | Serial, s | Kernels, s | Speed-up | At {arguments.bandwidth:g} GB/s |")
    print("|---" * 6 + "|")
    alone: dict[str, float] = {}
    torch.set_num_threads(1)
    for cores in [1, *arguments.cores]:
        # The engine plans for `cores` threads, while PyTorch itself keeps to one.
        with mock.patch.multiple(
            torch, get_num_threads=lambda cores=cores: cores, set_num_threads=mock.DEFAULT
        ):
            engine = Foveal(arguments.model, options)
            for workload in arguments.workloads:
                warming, first, second = (Inputs(seed, None, (1600, 1200)) for seed in range(3))
                serial_seconds(engine, workload, warming)
                serial = serial_seconds(engine, workload, first)
                kernels = kernel_seconds(engine, workload, second)
                reading = engine.last_work().bytes_read / (arguments.bandwidth * 1e9)
                on_one = alone.setdefault(workload, serial + kernels)
                ratios = (on_one / (serial + seconds) for seconds in (kernels, max(kernels, reading)))
                cells = workload, cores, f"{serial:.3f}", f"{kernels:.3f}", *(f"{x:.1f}" for x in ratios)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
