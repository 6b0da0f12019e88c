"""What one more row costs a step, measured as the engine runs."""

_MEMORY = 0.98  # the weight that earlier steps keep at each new one
_FEWEST, _MOST = 2.0, 32.0


class StepCost:
    """A decoding step takes as long as `fixed_rows` rows and its own: it reads all the weights once.

    The figure depends on the model, the number format and the machine, so a line is fitted to recent steps.
    """

    def __init__(self) -> None:
        self.fixed_rows = 10.0
        self._weight = self._rows = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, rows: int, seconds: float) -> None:
        """Of a step that only decoded."""
        self._weight = self._weight * _MEMORY + 1
        share, more_rows, more_seconds = 1 / self._weight, rows - self._rows, seconds - self._seconds
        self._rows, self._seconds = self._rows + share * more_rows, self._seconds + share * more_seconds
        self._variance = (1 - share) * (self._variance + share * more_rows**2)
        self._covariance = (1 - share) * (self._covariance + share * more_rows * more_seconds)
        if self._weight > 10 and self._variance > 4 and self._covariance > 0:  # or noise would decide
            fitted = self._seconds * self._variance / self._covariance - self._rows
            self.fixed_rows += 0.05 * (min(max(fitted, _FEWEST), _MOST) - self.fixed_rows)
