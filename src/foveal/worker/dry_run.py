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
from foveal.ops.torch_backend import TorchBackend
from foveal.quantized.sources import Source


class _Blank(NamedTuple):
    name: str
    shape: Sequence[int]
    form: None = None
    reason_to_widen: None = None

    def read(self, locate: Callable[[Path], Path] = Path) -> Tensor:
        return torch.zeros(()).expand(self.shape)


class _Unpacked(TorchBackend):
    def pack(self, *parts: Tensor) -> Tensor:
        return torch.empty(0)


def check_shapes(checkpoint: Checkpoint, family: Family, tensors: Mapping[str, Source]) -> None:
    weights = Weights({name: _Blank(each.name, each.shape) for name, each in tensors.items()}, _Unpacked())
    try:
        family.model(checkpoint, weights)
        weights.check_all_read()
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name} cannot be loaded. {error}") from error
