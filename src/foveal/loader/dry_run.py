"""Stand-ins with which a model is made without reading a weight.

That finds a wrong tensor before any memory is spent, and tells how much memory the matrices will take.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.loader.tensors import OpenFiles, StoredTensor
from foveal.ops.backend import Backend
from foveal.ops.coded import Coded, Codes, Form, Matrix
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
        return self._counted(parts, sum(part.numel() for part in parts) * self._real.weight_bytes)

    def pack_quantized(self, *parts: Tensor) -> Tensor:
        return self._counted(parts, self._real.quantized_bytes(sum(map(len, parts)), parts[0].shape[1]))

    def pack_coded(self, *parts: Matrix) -> Tensor:
        sizes = (
            self._real.coded_bytes(*part.shape, part.form)
            if isinstance(part, Coded)
            else part.numel() * self._real.weight_bytes
            for part in parts
        )
        return self._counted(parts, sum(sizes))

    def _counted(self, parts: Sequence[Matrix], size: int) -> Tensor:
        """The result works in ops, since a family may compute something once as it loads."""
        self.packed_bytes += size
        return torch.ones(()).expand(sum(map(len, parts)), parts[0].shape[1])
