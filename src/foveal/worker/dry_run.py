"""Makes a model without reading its weights, to find a wrong tensor before any memory is spent."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.errors import CheckpointError
from foveal.layers.weights import Weights
from foveal.models.family import Family
from foveal.ops.backend import Packed
from foveal.ops.coded import Coded, Codes, Form, Matrix
from foveal.ops.torch_backend import TorchBackend
from foveal.quantized.sources import Source

_FORM = Form(8, has_offsets=False)


class _Blank(NamedTuple):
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


class _Unpacked(TorchBackend):
    def pack_by(self, pack: Callable[..., Packed], *parts: Matrix) -> None:
        return None


def check_shapes(checkpoint: Checkpoint, family: Family, tensors: Mapping[str, Source]) -> None:
    weights = Weights({name: _Blank(each.name, each.shape) for name, each in tensors.items()}, _Unpacked())
    try:
        family.model(checkpoint, weights)
        weights.check_all_read()
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name} cannot be loaded. {error}") from error
