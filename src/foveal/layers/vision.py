"""The vision stack that all towers share: pre-norm blocks over the packed patches of several units."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.mlp import Mlp
from foveal.loader.checkpoint import Json
from foveal.ops.backend import Backend, Lengths, Linear, Norm, VisionForward

_HALVES = (0.5, 0.5, 0.5)
CLIP_SCALE = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # mean and std


@dataclass(frozen=True)
class VisionBlock:
    norm: Norm
    qkv: Linear
    heads: int
    output: Linear
    mlp: Mlp
    qk_norms: tuple[Norm, Norm] | None = None  # of each head

    def __call__(self, ops: Backend, x: Tensor, lengths: Lengths, rotation: Tensor | None = None) -> Tensor:
        """x: [patches, width]. Attention stays within each run of `lengths` patches."""
        x = self.attend(ops, x, lengths, rotation)
        return self.mlp(ops, x, residual=x)

    def attend(self, ops: Backend, x: Tensor, lengths: Lengths, rotation: Tensor | None = None) -> Tensor:
        query, key, value = ops.linear(x, self.qkv, norm=self.norm).chunk(3, dim=1)
        if self.qk_norms:
            query, key = norm_heads(ops, query, self.qk_norms[0]), norm_heads(ops, key, self.qk_norms[1])
        attended = ops.attention(query, key, value, self.heads, lengths, lengths, rotation)
        return ops.linear(attended, self.output, residual=x)


def norm_heads(ops: Backend, x: Tensor, norm: Norm) -> Tensor:
    """x: [rows, heads * the norm's width]."""
    return ops.norm(x.reshape(-1, len(norm.weight)), norm).view(x.shape)


def patch_places(rows: int, columns: int, merge: int) -> Tensor:
    """[2, patches]: each patch's row and column, token by token. A token is `merge` patches a side."""
    places = torch.meshgrid(torch.arange(rows * merge), torch.arange(columns * merge), indexing="ij")
    return torch.stack(places).view(2, rows, merge, columns, merge).transpose(2, 3).flatten(1)


def mean_of_runs(x: Tensor, length: int) -> Tensor:
    """Of each `length` rows. PyTorch's own mean adds in an order that depends on the shape."""
    return reduce(torch.add, x.view(-1, length, x.shape[1]).float().unbind(1)) / length


def capture_method(ops: Backend, method: Callable[..., Tensor], group: int) -> VisionForward:
    """`ops.capture_vision` for a tower that keeps the result. A cycle would let it outlive its engine."""
    weak = weakref.WeakMethod(method)
    return ops.capture_vision(lambda *inputs: weak()(*inputs), group)  # type: ignore[misc]


@dataclass(frozen=True)
class PixelScale:
    """A channel's 8-bit value v becomes (v / 255 - mean) / std."""

    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def parse(cls, settings: Json, mean: Sequence[float] = _HALVES, std: Sequence[float] = _HALVES) -> Self:
        """From an image processor's settings, with the family's defaults."""
        for step in ("do_resize", "do_rescale", "do_normalize"):
            if settings.get(step) is False:
                raise CheckpointError(f"The processor setting {step}=false is not supported.")
        if not math.isclose(settings.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
            raise CheckpointError("The processor setting rescale_factor must be 1/255.")
        return cls(settings.get("image_mean") or mean, settings.get("image_std") or std)

    def patches(self, ops: Backend, unit: Unit, size: int, block: int = 1) -> Tensor:
        """[patches, channel * frame * y * x]. Patches run row by row within `block` x `block` groups, and
        the groups row by row, so that a merger finds each group's patches side by side."""
        pixels = torch.from_numpy(unit.pixels).to(ops.device)
        frames, height, width, channels = pixels.shape
        side = size * block
        pixels = pixels[:, : height // side * side, : width // side * side]
        pixels = pixels.reshape(frames, height // side, block, size, width // side, block, size, channels)
        values = pixels.permute(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, channels, frames * size * size).float()
        mean, std = (
            torch.tensor(x, dtype=torch.float32, device=ops.device)[:, None] * 255
            for x in (self.mean, self.std)
        )
        return values.sub_(mean).div_(std).flatten(1).to(ops.dtype)
