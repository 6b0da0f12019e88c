"""A tower with 2-D rotary positions, whose patches are averaged three by three."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.rotary import axial_rotary, rope_settings
from foveal.layers.vision import PixelScale, mean_of_runs, norm_heads, patch_places
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import Backend

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def tower_settings(config: Json) -> Json:
    if not config.get("vision_config"):
        raise CheckpointError("config.json has no vision_config.")
    return {**_DEFAULTS, **config["vision_config"]}


class _Clipped:
    """A linear layer that may clamp its input and its output to stored bounds."""

    def __init__(self, weights: Weights, outputs: int, inputs: int, *, clips: bool) -> None:
        self._layer = weights.linear("linear", outputs, inputs, bias=False)
        sides = ("input", "output") if clips else ()
        self._bounds = [[float(weights.stored(f"{side}_{end}")) for end in ("min", "max")] for side in sides]

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        if not self._bounds:
            return ops.linear(x, self._layer)
        (low, high), (output_low, output_high) = self._bounds
        return ops.linear(x.clamp(low, high), self._layer).clamp_(output_low, output_high)


class _Block:
    def __init__(self, vision: Json, weights: Weights) -> None:
        def linear(name: str, outputs: int, inputs: int) -> _Clipped:
            return _Clipped(weights[name], outputs, inputs, clips=bool(vision.get("use_clipped_linears")))

        width, inner, eps, dim = (
            vision[n] for n in ("hidden_size", "intermediate_size", "rms_norm_eps", "head_dim")
        )
        self._heads, self._activation = (
            vision["num_attention_heads"],
            activation_named(vision["hidden_activation"]),
        )
        self._norms = [weights.rms_norm(f"{name}_layernorm", width, eps) for name in _NORMS]
        self._qkv = [linear(f"self_attn.{name}_proj", self._heads * dim, width) for name in "qkv"]
        query_norm, key_norm = (weights.rms_norm(f"self_attn.{name}_norm", dim, eps) for name in "qk")
        query_norm = replace(query_norm, weight=query_norm.weight * math.sqrt(dim))  # attention is unscaled
        self._head_norms = query_norm, key_norm, weights.plain_norm(dim, eps)
        self._output = linear("self_attn.o_proj", width, self._heads * dim)
        self._gate, self._up = (linear(f"mlp.{name}_proj", inner, width) for name in ("gate", "up"))
        self._down = linear("mlp.down_proj", width, inner)

    def __call__(self, ops: Backend, x: Tensor, lengths: Sequence[int], rotation: Tensor) -> Tensor:
        y = ops.norm(x, self._norms[0])
        query, key, value = (
            norm_heads(ops, layer(ops, y), norm)
            for layer, norm in zip(self._qkv, self._head_norms, strict=True)
        )
        # Each half of a head is split in two for its own axis. The op splits the whole head.
        query, key = (
            each.view(len(x), self._heads, 2, 2, -1).transpose(2, 3).flatten(1) for each in (query, key)
        )
        y = self._output(ops, ops.attention(query, key, value, self._heads, lengths, lengths, rotation))
        x = ops.rowwise(y, norm=self._norms[1], residual=x)
        y = ops.norm(x, self._norms[2])
        y = ops.rowwise(self._gate(ops, y), activation=self._activation, factor=self._up(ops, y))
        return ops.rowwise(self._down(ops, y), norm=self._norms[3], residual=x)


class Encoder:
    def __init__(self, config: Json, weights: Weights, output_width: int) -> None:
        """`weights` has `vision_tower` and `embed_vision`."""
        vision, tower, self._ops = tower_settings(config), weights["vision_tower"], weights.backend
        width, self._patch_size, self._pool = (
            vision["hidden_size"],
            vision["patch_size"],
            vision["pooling_kernel_size"],
        )
        self._scale = PixelScale.parse({})
        self._patch = tower.linear("patch_embedder.input_proj", width, 3 * self._patch_size**2, bias=False)
        self._tables = tower.tensor(
            "patch_embedder.position_embedding_table", 2, vision["position_embedding_size"], width
        )
        self._rotary = axial_rotary(vision["head_dim"], float(rope_settings(vision)["rope_theta"]))
        depth = vision["num_hidden_layers"]
        self._blocks = [_Block(vision, tower[f"encoder.layers.{index}"].of_block()) for index in range(depth)]
        names = ("std_bias", "std_scale") if vision.get("standardize") else ()
        self._standard = [tower.float32(name, width) for name in names]
        self._norm = weights.plain_norm(width, vision["rms_norm_eps"])
        self._projection = weights.linear(
            "embed_vision.embedding_projection", output_width, width, bias=False
        )

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        ops, size, pool = self._ops, self._patch_size, self._pool
        patches = torch.cat([self._scale.patches(ops, unit, size, pool) for unit in units])
        patches = patches.view(-1, 3, size * size).mT.flatten(1)  # with the channel last
        grids = [[side // (size * pool) for side in unit.pixels.shape[1:3]] for unit in units]
        places = torch.cat([patch_places(rows, columns, pool) for rows, columns in grids], dim=1).flip(0)
        learned = ops.take_rows(self._tables[0], places[0]) + ops.take_rows(self._tables[1], places[1])
        x, rotation = ops.linear(patches, self._patch, residual=learned), ops.rotation(places, self._rotary)
        for block in self._blocks:
            x = block(ops, x, [unit.rows * pool**2 for unit in units], rotation)
        x = mean_of_runs(x, pool**2) * math.sqrt(x.shape[1])
        if self._standard:
            x = (x - self._standard[0]) * self._standard[1]
        return ops.linear(x.to(ops.dtype), self._projection, norm=self._norm)
