"""Stand-ins with which a model is made without reading a weight.

That finds a wrong tensor before any memory is spent, and tells how much memory the matrices will take.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.loader.tensors import OpenFiles, StoredTensor
from foveal.ops.backend import Backend, Role
from foveal.ops.coded import Coded, Codes, Form, Matrix, form_of
from foveal.ops.torch_backend import TorchBackend


class Blank(NamedTuple):
    """A tensor that is all ones and takes no memory."""

    name: str
    shape: Sequence[int]
    form: Form | None
    reason_to_widen: None = None

    @classmethod
    def like(cls, tensor: StoredTensor) -> "Blank":
        return cls(tensor.name, tensor.shape, tensor.form)

    def read(self, files: OpenFiles) -> Matrix:
        if self.form is None:
            return torch.ones(()).expand(self.shape)
        outputs, inputs = self.shape
        runs = -(-inputs // self.form.run)

        def ones(rows: Tensor) -> Codes:
            return Codes(torch.ones(len(rows), inputs, dtype=torch.int8), torch.ones(len(rows), runs), None)

        return Coded(self.form, (outputs, inputs), ones)


class SizingBackend(TorchBackend):
    """Packs nothing, and adds up the bytes that another back end would take."""

    def __init__(self, real: Backend) -> None:
        super().__init__()
        self._real = real
        self.packed_bytes = 0

    def pack(self, *parts: Tensor) -> Tensor:
        return self.pack_as("plain", *parts)

    def pack_as(self, role: Role, *parts: Matrix) -> Tensor:
        """The result works in ops, since a family may compute something once as it loads."""
        inputs = parts[0].shape[1]
        for form, run in groupby(parts, form_of):
            self.packed_bytes += self._real.bytes_as(role, sum(map(len, run)), inputs, form)
        return torch.ones(()).expand(sum(map(len, parts)), inputs)
