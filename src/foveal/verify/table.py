"""The findings as text."""

from collections.abc import Sequence

from foveal.verify.cases import Case
from foveal.verify.stages import Finding

_HEADINGS = ("case", "stage", "measure", "measured", "bound", "verdict")


def table(findings: Sequence[tuple[Case, Finding]]) -> str:
    rows = [_HEADINGS] + [
        (case.name, f.stage, f.measure, _number(f.figure), _number(f.bound), "ok" if f.passed else "MISMATCH")
        for case, f in findings
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    details = [f"{case.name}, {f.stage}: {f.detail}." for case, f in findings if f.detail and not f.passed]
    return "\n".join([*lines, "", *details] if details else lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.1e}"
