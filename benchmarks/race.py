"""Times several of foveal's number formats in turns with other servers, on `foveal bench`'s workloads.

python benchmarks/race.py photo decode1 --peer q8=http://127.0.0.1:8080 [--formats default w8a8]

A ratio is the median, over the repeats, of how many times as fast a format was as a peer in the same repeat.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

from foveal.bench.inputs import Inputs
from foveal.bench.runner import EngineProcess, run_workloads
from foveal.bench.workloads import WORKLOADS


def spread(values: Sequence[float]) -> str:
    middle, low, high = (
        f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in (median(values), min(values), max(values))
    )
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokenizer", help="the checkpoint that a GGUF file was made from")
    parser.add_argument("--formats", nargs="+", default=["default", "w8a8"])
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--photo-size", nargs=2, type=int, default=(1600, 1200))
    parser.add_argument("--pdf", type=Path)
    arguments = parser.parse_args()
    drafts, *others = {WORKLOADS[name].drafts for name in arguments.workloads}
    if others:
        parser.error("Some of these run with drafts and some without, so run them apart.")
    options = {} if drafts else {"speculative_config": {"num_speculative_tokens": 0}}
    options |= {"tokenizer": arguments.tokenizer}
    peers = dict(given.split("=", 1) for given in arguments.peer)
    engines = [
        EngineProcess(
            name, "foveal", arguments.model, options | {"quantization": None if name == "default" else name}
        )
        for name in arguments.formats
    ] + [EngineProcess(name, "peer", url, {}) for name, url in peers.items()]
    inputs_for = partial(Inputs, photo=None, photo_size=tuple(arguments.photo_size), pdf=arguments.pdf)
    with ExitStack() as stack:
        for engine in engines:
            stack.enter_context(closing(engine))
        results = run_workloads(engines, arguments.workloads, arguments.repeats, inputs_for, native=False)
    for workload, figures in results.figures.items():
        unit = WORKLOADS[workload].unit
        values = {name: [figure.value for figure in runs] for name, runs in figures.items()}
        print(f"{workload}, {unit}: " + "; ".join(f"{name} {spread(own)}" for name, own in values.items()))
        for name in arguments.formats:
            for peer in peers:
                pairs = zip(values[name], values[peer], strict=True)
                print(
                    f"  {name} against {peer}: {spread([b / a if unit == 's' else a / b for a, b in pairs])}"
                )


if __name__ == "__main__":
    main()
