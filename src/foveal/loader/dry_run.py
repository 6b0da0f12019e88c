"""Makes a model without reading its weights, to find a wrong tensor before any memory is spent."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.ops.backend import Packed
from foveal.ops.coded import Coded, Codes, Form, Matrix
from foveal.ops.torch_backend import TorchBackend

_FORM = Form(8, has_offsets=False)


class Blank(NamedTuple):
    """A matrix is coded, since cutting one then copies nothing."""

    name: str
    shape: Sequence[int]
    form: Form = _FORM
    reason_to_widen: None = None

    def read(self, locate: Callable[[Path], Path] = Path) -> Matrix:
        if len(self.shape) != 2:
            return torch.zeros(()).expand(self.shape)
        outputs, inputs = self.shape

        def zeros(rows: Tensor) -> Codes:
            scales = torch.zeros(len(rows), -(-inputs // _FORM.run))
            return Codes(torch.zeros(len(rows), inputs, dtype=torch.int8), scales, None)

        return Coded(_FORM, (outputs, inputs), zeros)


class Unpacked(TorchBackend):
    def pack_by(self, pack: Callable[..., Packed], *parts: Matrix) -> None:
        return None
