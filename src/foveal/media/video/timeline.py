"""From a file's time stamps to seconds, a rate and a duration."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Timeline:
    times: NDArray[np.float64]
    fps: float | None
    duration: float | None


def timeline(
    stamps: NDArray[np.int64],
    tick: Fraction,
    last_frame_ticks: int,
    lost: int,
    stated_rates: Sequence[Fraction],
) -> Timeline:
    """`stamps` ascend, in units of `tick` seconds. A stated rate counts only if the stamps bear it out."""
    count = len(stamps)
    times = (stamps - stamps[0]).astype(np.float64) * tick.numerator / tick.denominator
    span = int(stamps[-1] - stamps[0]) * tick
    measured = [(count - 1) / span] if span else []
    for rate in map(float, [*stated_rates, *measured]):
        # Containers round stamps to their tick, Matroska to a millisecond; a constant rate undoes that.
        slots = np.rint(times * rate)
        fills_slots = slots[-1] < count + lost and (np.diff(slots) > 0).all()
        if fills_slots and np.abs(slots / rate - times).max() <= min(float(tick), 0.25 / rate):
            return Timeline(slots / rate, rate, float(slots[-1] + 1) / rate)

    last_frame = last_frame_ticks * tick or span / max(1, count - 1)
    duration = float(span + last_frame)
    if not duration:
        return Timeline(times, None, None)
    return Timeline(times, count / duration, duration)
