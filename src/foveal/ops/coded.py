"""A quantised matrix as its checkpoint means it, whatever the layout in the file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

_READ_AT_ONCE = 1 << 20  # weights


class Form(NamedTuple):
    """How the kernels hold codes. Each 32 have either a scale and an offset, or two scales."""

    bits: int  # 4, 6 or 8
    has_offsets: bool

    @property
    def run(self) -> int:
        """The inputs that share a scale."""
        return 32 if self.has_offsets else 16


class Codes(NamedTuple):
    """A weight is code * scale + offset."""

    codes: Tensor  # [rows, inputs], int8, signed at any width
    scales: Tensor  # [rows, inputs / run], float32
    offsets: Tensor | None  # the same


@dataclass(frozen=True)
class Coded:
    """Its rows are decoded when they are asked for, so that a large one is never held whole."""

    form: Form
    shape: tuple[int, int]
    read: Callable[[Tensor], Codes]  # the rows of these numbers

    @classmethod
    def of(cls, form: Form, whole: Codes) -> Self:
        codes, scales, offsets = whole

        def read(rows: Tensor) -> Codes:
            return Codes(codes[rows], scales[rows], None if offsets is None else offsets[rows])

        return cls(form, (len(codes), codes.shape[1]), read)

    def __len__(self) -> int:
        return self.shape[0]

    def pieces(self) -> Iterator[Tensor]:
        """The rows' numbers, as many at a time as are worth reading."""
        return iter(torch.split(torch.arange(len(self)), max(1, _READ_AT_ONCE // self.shape[1])))

    def widened(self) -> Tensor:
        def spread(x: Tensor) -> Tensor:
            return x.repeat_interleave(self.form.run, dim=1)[:, : self.shape[1]]

        floats = torch.empty(self.shape)
        for rows in self.pieces():
            codes, scales, offsets = self.read(rows)
            scaled = codes * spread(scales)
            floats[rows] = scaled if offsets is None else scaled.add_(spread(offsets))
        return floats

    def __getitem__(self, index: tuple[slice | Tensor, slice | Tensor]) -> "Matrix":
        """Columns that do not come in whole runs come as floats."""
        kept, columns = (torch.arange(size)[own] for size, own in zip(self.shape, index, strict=True))
        run, all_columns = self.form.run, torch.arange(self.shape[1])
        if torch.equal(columns, all_columns):
            return Coded(self.form, (len(kept), len(columns)), lambda rows: self.read(kept[rows]))
        runs = columns[::run] // run
        if not torch.equal(columns, (runs[:, None] * run + torch.arange(run)).flatten()[: len(columns)]):
            return as_floats(self[kept, :])[:, columns]

        def read(rows: Tensor) -> Codes:
            codes, scales, offsets = self.read(kept[rows])
            return Codes(codes[:, columns], scales[:, runs], None if offsets is None else offsets[:, runs])

        return Coded(self.form, (len(kept), len(columns)), read)


Matrix: TypeAlias = Tensor | Coded


def as_floats(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, torch.Tensor) else matrix.widened()


def form_of(matrix: Matrix) -> Form | None:
    return matrix.form if isinstance(matrix, Coded) else None


def concatenated(parts: Sequence[Matrix]) -> Matrix:
    """One below another. Parts that differ in their form come as floats."""
    coded = [part for part in parts if isinstance(part, Coded) and part.form == form_of(parts[0])]
    if len(coded) < len(parts):
        return torch.cat(list(map(as_floats, parts)))
    codes, scales, offsets = zip(*(part.read(torch.arange(len(part))) for part in coded), strict=True)
    form = coded[0].form
    return Coded.of(
        form, Codes(torch.cat(codes), torch.cat(scales), torch.cat(offsets) if form.has_offsets else None)
    )
