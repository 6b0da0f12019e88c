"""The gated delta rule in plain PyTorch, token by token and in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from foveal.core.step import StateSlots
from foveal.ops.backend import DeltaRule, DeltaShape


def state_floats(shape: DeltaShape) -> int:
    """A state is a matrix for each value head, and then the convolution's last inputs."""
    return shape.value_heads * shape.key_dim * shape.value_dim + (shape.taps - 1) * shape.channels


def advance(x: Tensor, start: int, slots: StateSlots, states: Tensor, rule: DeltaRule) -> Tensor:
    """From one sequence's rows, with their steps last, to what they read: [rows, value_heads, value_dim]."""
    key_heads, heads, key_dim, value_dim, taps = shape = rule.shape
    state = states[slots.source] if start else states.new_zeros(states.shape[1])
    matrices = state[: heads * key_dim * value_dim].view(heads, key_dim, value_dim)
    inputs = torch.cat([state[matrices.numel() :].view(-1, shape.channels), x[:, : shape.channels]])
    mixed = functional.silu((inputs.unfold(0, taps, 1) * rule.filter.T).sum(dim=-1))

    both = mixed[:, : 2 * key_heads * key_dim].reshape(len(x), 2, key_heads, 1, key_dim)
    both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    queries, keys = both.repeat_interleave(heads // key_heads, dim=2).unbind(1)  # [rows, heads, 1, key_dim]
    values = mixed[:, 2 * key_heads * key_dim :].reshape(len(x), heads, 1, value_dim)
    betas = torch.sigmoid(x[:, -2 * heads : -heads])[..., None, None]
    decays = torch.exp(-rule.rates * functional.softplus(x[:, -heads:] + rule.step_biases))[..., None, None]

    read, saves = [], dict(slots.saves)
    for row, key in enumerate(keys):
        matrices = matrices * decays[row]
        matrices = matrices + key.mT * (betas[row] * (values[row] - key @ matrices))
        read.append((queries[row] @ matrices)[:, 0])
        if (slot := saves.get(start + row + 1)) is not None:
            states[slot] = torch.cat([matrices.flatten(), inputs[row + 1 : row + taps].flatten()])
    scaled: Tensor = torch.stack(read) * key_dim**-0.5
    return scaled
