"""A model's tensor as a part of a GGUF tensor, or as several of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.loader.tensors import FileRows, OpenFiles
from foveal.ops.coded import Form, Matrix, as_floats, concatenated

if TYPE_CHECKING:  # families import this file, and most models do without the gguf package
    from foveal.loader.gguf.header import TensorInfo


@dataclass(frozen=True, eq=False)
class Part:
    info: "TensorInfo"
    shape: tuple[int, ...]  # as the model knows it
    rows: range  # of the stored tensor. A vector counts as one column.
    row_order: Tensor | None = None
    column_order: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None  # of its floats, in their stored shape
    factor: float = 1.0  # of all its values

    @classmethod
    def of(cls, info: "TensorInfo") -> Self:
        if len(info.shape) == 1 and info.is_float:
            return cls(info._replace(shape=(*info.shape, 1)), info.shape, range(info.shape[0]))
        info.check_readable()
        return cls(info, info.shape, range(info.rows))

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def form(self) -> Form | None:
        return self.info.form if len(self.shape) == 2 and not self.change and self.factor == 1 else None

    @property
    def reason_to_widen(self) -> str | None:
        return None if self.info.is_float or self.info.form else f"{self.info.type.name} weights"

    def split(self, *sizes: int) -> list[Self]:
        """Along its first axis. The last part takes what `sizes` leave."""
        ends, each = [*accumulate(sizes, initial=0), self.shape[0]], len(self.rows) // self.shape[0]
        return [
            replace(self, shape=(end - first, *self.shape[1:]), rows=self.rows[first * each : end * each])
            for first, end in pairwise(ends)
        ]

    def unstacked(self) -> list[Self]:
        return [replace(part, shape=self.shape[1:]) for part in self.split(*[1] * (self.shape[0] - 1))]

    def values(self) -> list[float]:
        """Of a small one that holds settings."""
        return as_floats(self.read(OpenFiles())).flatten().tolist()

    def rows_in_file(self) -> FileRows | None:
        is_as_stored = self.row_order is self.column_order is None and not self.change and self.factor == 1
        return self.info.rows_in_file() if is_as_stored and self.shape == self.info.shape else None

    def read(self, files: OpenFiles) -> Matrix:
        matrix = self.info.read(self.rows, files)
        if self.row_order is not None:
            matrix = matrix[self.row_order, :]
        if self.column_order is not None:
            matrix = matrix[:, self.column_order]
        if self.factor != 1:
            matrix = as_floats(matrix).float() * self.factor
        if self.change:
            matrix = self.change(as_floats(matrix).float().view(self.info.shape))
        return matrix if self.form else as_floats(matrix).reshape(self.shape)


@dataclass(frozen=True)
class Joined:
    """Parts one below another, or else stacked along a new axis."""

    parts: Sequence[Part]
    new_axis: int | None = None

    def __post_init__(self) -> None:
        if len({part.shape for part in self.parts}) > 1:
            raise CheckpointError(f"The tensors {self.name} differ in their shapes.")

    @property
    def name(self) -> str:
        return " and ".join(part.name for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        each, count, axis = self.parts[0].shape, len(self.parts), self.new_axis
        return (count * each[0], *each[1:]) if axis is None else (*each[:axis], count, *each[axis:])

    @property
    def form(self) -> Form | None:
        return self.parts[0].form if len({part.form for part in self.parts}) == 1 else None

    @property
    def reason_to_widen(self) -> str | None:
        if not self.form and any(part.form for part in self.parts):
            return "A tower's queries, keys and values of mixed types"
        return next(filter(None, (part.reason_to_widen for part in self.parts)), None)

    def read(self, files: OpenFiles) -> Matrix:
        matrices = [part.read(files) for part in self.parts]
        if self.new_axis is None:
            return concatenated(matrices)
        return torch.stack(list(map(as_floats, matrices)), self.new_axis)


def transposed_order(*sizes: int, each: int = 1) -> Tensor:
    """The order that swaps the last two axes of `sizes`, whose entries are runs of `each`."""
    return torch.arange(math.prod(sizes) * each).view(*sizes, each).transpose(-2, -3).flatten()
