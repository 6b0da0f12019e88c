"""A quantised matrix as its checkpoint means it, whatever the layout in the file."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

RUNS = {4: 32, 8: 16}  # by bits: the inputs that share a scale


@dataclass(frozen=True)
class Coded:
    """A weight is code * scale + offset."""

    bits: int
    codes: Tensor  # [outputs, inputs], int8, signed at either width
    scales: Tensor  # [outputs, inputs / RUNS[bits]], float32
    offsets: Tensor | None  # the same at 4 bits, and None at 8

    def widened(self) -> Tensor:
        def spread(x: Tensor) -> Tensor:
            return x.repeat_interleave(RUNS[self.bits], dim=1)[:, : self.codes.shape[1]]

        scaled = self.codes * spread(self.scales)
        return scaled if self.offsets is None else scaled.add_(spread(self.offsets))

    def __getitem__(self, index: tuple[slice | Tensor, slice]) -> "Matrix":
        """Columns that start within a run come as floats."""
        rows, (first, end, _), run = index[0], index[1].indices(self.codes.shape[1]), RUNS[self.bits]
        if first % run:
            return self.widened()[index]
        runs = rows, slice(first // run, -(-end // run))
        offsets = None if self.offsets is None else self.offsets[runs]
        return Coded(self.bits, self.codes[index], self.scales[runs], offsets)


Matrix: TypeAlias = Tensor | Coded


def as_floats(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, torch.Tensor) else matrix.widened()
