"""Progress on standard error: a bar on a terminal, and elsewhere a line now and then."""

import io
import sys
from typing import Any

import tqdm
import tqdm.auto

LINE_SECONDS = 15.0  # before the first line too, so that short work stays silent
_LINE = "foveal: {n_fmt} of {total_fmt} {unit}s after {elapsed}, about {remaining} left{postfix}"


class _Lines(io.TextIOBase):
    def write(self, text: str) -> int:
        if line := text.strip():  # without what moves a terminal's cursor
            print(line, file=sys.stderr, flush=True)
        return len(text)


def progress(unit: str, *, shown: bool, **options: Any) -> "tqdm.tqdm[Any]":
    """Takes tqdm's options."""
    if not shown or sys.stderr.isatty():
        return tqdm.auto.tqdm(unit=unit, disable=not shown, **options)
    options |= {"delay": LINE_SECONDS, "mininterval": LINE_SECONDS, "miniters": 1, "smoothing": 0}
    return tqdm.tqdm(unit=unit, file=_Lines(), bar_format=_LINE, position=0, **options)
