"""Learned queries that attend once to a slice's patches, so that any slice becomes as many tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.weights import Weights
from foveal.ops.backend import Lengths, Linear

_HEAD_DIM = 128
_EPS = 1e-6


class Resampler:
    def __init__(self, weights: Weights, queries: int, input_width: int, width: int) -> None:
        if width % _HEAD_DIM:
            raise CheckpointError(f"hidden_size={width} is no multiple of the resampler's head, {_HEAD_DIM}.")
        self._ops = ops = weights.backend
        self._width = width
        self._widen = (
            weights.linear("kv_proj", width, input_width, bias=False) if input_width != width else None
        )
        self._input_norm = weights.layer_norm("ln_kv", width, _EPS)
        matrices = weights.stored("attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = weights.tensor("attn.in_proj_bias", 3 * width).chunk(3)
        query, self._key, self._value = map(Linear, map(ops.pack, matrices), biases)
        self.queries = ops.linear(  # [queries, width], the same for every slice
            weights.tensor("query", queries, width), query, norm=weights.layer_norm("ln_q", width, _EPS)
        )
        self._output = weights.linear("attn.out_proj", width, width, bias=True)
        self._output_norm = weights.layer_norm("ln_post", width, _EPS)
        # Stored as [inputs, outputs], unlike a linear layer's weight.
        self._projection = Linear(ops.pack(weights.stored("proj", width, width).T.contiguous()))

    def places(self, grids: Sequence[tuple[int, int]]) -> Tensor:
        """[patches, width], for slices with `grids` (rows, columns)."""
        return torch.cat([_places(rows, columns, self._width) for rows, columns in grids]).to(self.queries)

    def __call__(
        self, x: Tensor, places: Tensor, lengths: Lengths, queries: Tensor, counts: Lengths
    ) -> Tensor:
        """Each slice has `lengths` of the patches, and `counts` of the queries and of the result's rows."""
        ops = self._ops
        x = ops.norm(x if self._widen is None else ops.linear(x, self._widen), self._input_norm)
        keys, values = ops.linear(x + places, self._key), ops.linear(x, self._value)
        attended = ops.attention(queries, keys, values, self._width // _HEAD_DIM, counts, lengths)
        return ops.linear(ops.linear(attended, self._output), self._projection, norm=self._output_norm)


def _places(rows: int, columns: int, width: int) -> Tensor:
    """[rows * columns, width]: the waves of a patch's column, then those of its row."""
    table = np.empty((rows, columns, 2, width // 2), np.float32)
    table[:, :, 0] = _waves(columns, width // 4)
    table[:, :, 1] = _waves(rows, width // 4)[:, None]
    return torch.from_numpy(table.reshape(-1, width))


def _waves(length: int, frequencies: int) -> NDArray[np.float64]:
    """[length, 2 * frequencies]: sines, then cosines."""
    angles = np.outer(np.arange(length), 10_000.0 ** (-np.arange(frequencies) / frequencies))
    return np.hstack([np.sin(angles), np.cos(angles)])
