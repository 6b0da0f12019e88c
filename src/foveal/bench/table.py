"""The results as a Markdown table."""

from collections.abc import Sequence
from statistics import median

from foveal.bench.runner import Limits, Results
from foveal.bench.workloads import WORKLOADS, Figure


def table(results: Results) -> str:
    own, *others = names = list(next(iter(results.figures.values())))
    rows = [["Workload", "Prompt tokens", own, "Share of peak", *others]]
    for workload, figures in results.figures.items():
        unit, ours, timing = WORKLOADS[workload].unit, _median(figures[own]), figures[own][-1].timing
        units = "" if timing.encoded_units is None else f" ({timing.encoded_units} units encoded)"
        cells = [
            f"{workload}, {unit}",
            f"{timing.prompt_tokens or ''}{units}",
            _figure(figures[own]),
            _share(figures[own], results.limits),
        ]
        for name in others:
            ratio = _median(figures[name]) / ours if unit == "s" else ours / _median(figures[name])
            cells.append(f"{_figure(figures[name])} ({ratio:.2f}x)")
        rows.append(cells)
    for label, values in (
        ("start to a first answer, s", {name: start.seconds for name, start in results.starts.items()}),
        ("peak memory by then, GB", {name: start.peak_bytes / 1e9 for name, start in results.starts.items()}),
        ("peak after one photo, GB", {name: size / 1e9 for name, size in results.photo_peak_bytes.items()}),
    ):
        if values:
            first, *rest = (_number(values[name]) if name in values else "" for name in names)
            rows.append([label, "", first, "", *rest])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    if limits := results.limits:
        lines.append(
            f"\nPeak on {limits.threads} threads with {limits.instruction_set}: "
            f"{limits.operations / 1e9:.0f} GOP/s in int16, {limits.bytes_read / 1e9:.0f} GB/s from memory."
        )
    return "\n".join(lines)


def _median(figures: Sequence[Figure]) -> float:
    return median(figure.value for figure in figures)


def _figure(figures: Sequence[Figure]) -> str:
    """The median, and the range if there are several."""
    low, *others = sorted(figure.value for figure in figures)
    return _number(_median(figures)) + (f" [{_number(low)} to {_number(others[-1])}]" if others else "")


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _share(figures: Sequence[Figure], limits: Limits | None) -> str:
    """The least time that arithmetic or memory allows, over the time taken."""
    shares = [
        max(work.operations / limits.operations, work.bytes_read / limits.bytes_read) / figure.seconds
        for figure in figures
        if limits and (work := figure.work)
    ]
    return f"{median(shares):.0%}" if shares else ""
