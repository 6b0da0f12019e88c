"""The feed-forward half of a transformer block."""

from dataclasses import dataclass

from torch import Tensor

from foveal.ops.backend import Activation, Backend, Linear, Norm


@dataclass(frozen=True)
class Mlp:
    norm: Norm | None
    first: Linear  # the gate, where there is an `up`
    activation: Activation
    last: Linear
    up: Linear | None = None

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None = None) -> Tensor:
        inner = ops.linear(x, self.first, norm=self.norm, activation=self.activation, up=self.up)
        return ops.linear(inner, self.last, residual=residual)
