"""Each tower takes some units and gives a row for each. No unit affects another's."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from foveal.core.units import Unit
from foveal.layers.mlp import Mlp
from foveal.layers.siglip import SiglipConfig, siglip_block
from foveal.layers.vision import PixelScale, VisionBlock
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import Linear


class _Blocks:
    def __init__(self, config: SiglipConfig, weights: Weights) -> None:
        self._ops = weights.backend
        self._blocks = [
            siglip_block(config, weights[f"encoder.layers.{index}"].of_block())
            for index in range(config.depth)
        ]

    def all_rows(self, x: Tensor, lengths: list[int]) -> Tensor:
        for block in self._blocks:
            x = block(self._ops, x, lengths)
        return x

    def one_row_each(self, x: Tensor, lengths: list[int], rows: Tensor, *, causal: bool = False) -> Tensor:
        """The last block computes only `rows`, which see all of their units."""
        if causal:  # Each token is then a segment of one query, whose keys are those up to its own.
            starts = accumulate(lengths, initial=0)
            seen = [
                torch.arange(s, s + i + 1) for n, s in zip(lengths, starts, strict=False) for i in range(n)
            ]
            keys, key_lengths = torch.cat(seen), [len(each) for each in seen]
        for block in self._blocks[:-1]:
            x = self._pass(block, x, None, keys, key_lengths) if causal else block(self._ops, x, lengths)
        return self._pass(self._blocks[-1], x, rows, None, lengths)

    def _pass(
        self, block: VisionBlock, x: Tensor, rows: Tensor | None, keys: Tensor | None, lengths: list[int]
    ) -> Tensor:
        """Each of `rows` attends to its own run of `keys`. None stands for all, in order."""
        ops = self._ops
        query, key, value = ops.linear(x, block.qkv, norm=block.norm).chunk(3, dim=1)
        if rows is not None:
            x, query = ops.take_rows(x, rows), ops.take_rows(query, rows)
        if keys is not None:
            key, value = ops.take_rows(key, keys), ops.take_rows(value, keys)
        attended = ops.attention(query, key, value, block.heads, [1] * len(lengths), lengths)
        x = ops.linear(attended, block.output, residual=x)
        return block.mlp(ops, x, residual=x)


class TextTower:
    """Its vector is that of a text's last token."""

    def __init__(self, settings: Json, weights: Weights, projection: Linear, *, causal: bool) -> None:
        config, embeddings = SiglipConfig.parse(settings), weights["embeddings"]
        self._ops, self._projection, self._causal = weights.backend, projection, causal
        self._tokens = embeddings.table("token_embedding", settings["vocab_size"], config.width)
        positions = settings["max_position_embeddings"]
        self._positions = embeddings.tensor("position_embedding.weight", positions, config.width)
        self._blocks = _Blocks(config, weights)
        self._norm = weights.layer_norm("final_layer_norm", config.width, config.eps)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        texts = [torch.tensor(unit.arrays["token_ids"]) for unit in units]
        lengths = [len(text) for text in texts]
        x = self._tokens(torch.cat(texts)) + torch.cat([self._positions[:length] for length in lengths])
        x = self._blocks.one_row_each(x, lengths, torch.tensor(lengths).cumsum(0) - 1, causal=self._causal)
        return self._ops.linear(x, self._projection, norm=self._norm)


class ClipTower:
    """Its vector is that of a class token before the patches."""

    def __init__(self, settings: Json, scale: PixelScale, weights: Weights, projection: Linear) -> None:
        config, embeddings = SiglipConfig.parse(settings), weights["embeddings"]
        self._ops, self._scale, self._projection = weights.backend, scale, projection
        self._size = size = config.patch_size
        self._patch = embeddings.linear("patch_embedding", config.width, (3, size, size), bias=False)
        self._class = embeddings.tensor("class_embedding", config.width)
        self._positions = embeddings.tensor("position_embedding.weight", config.side**2 + 1, config.width)
        self._first_norm = weights.layer_norm("pre_layrnorm", config.width, config.eps)
        self._blocks = _Blocks(config, weights)
        self._norm = weights.layer_norm("post_layernorm", config.width, config.eps)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        ops, count, length = self._ops, len(units), len(self._positions)
        x = ops.linear(torch.cat([self._scale.patches(ops, unit, self._size) for unit in units]), self._patch)
        x = torch.cat([self._class.expand(count, 1, -1), x.view(count, length - 1, -1)], dim=1)
        x = ops.norm((x + self._positions).flatten(0, 1), self._first_norm)
        x = self._blocks.one_row_each(x, [length] * count, torch.arange(count) * length)
        return ops.linear(x, self._projection, norm=self._norm)


class SiglipTower:
    """Its vector is what a learned query draws from the patches."""

    def __init__(self, settings: Json, scale: PixelScale, weights: Weights, *, is_flexible: bool) -> None:
        """A flexible one, which its makers call NaFlex, takes any grid of patches."""
        config, embeddings = SiglipConfig.parse(settings), weights["embeddings"]
        self._ops, self._scale, self._is_flexible = weights.backend, scale, is_flexible
        self._size = size = config.patch_size
        kernel = 3 * size**2 if is_flexible else (3, size, size)
        self._patch = embeddings.linear("patch_embedding", config.width, kernel, bias=True)
        positions = settings["num_patches"] if is_flexible else config.side**2
        self._positions = embeddings.tensor("position_embedding.weight", positions, config.width)
        self._blocks = _Blocks(config, weights)
        self._head = _AttentionPool(config, weights)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        patches, positions = zip(*map(self._inputs, units), strict=True)
        lengths = [len(each) for each in patches]
        x = self._ops.linear(torch.cat(patches), self._patch, residual=torch.cat(positions))
        return self._head(self._blocks.all_rows(x, lengths), lengths)

    def _inputs(self, unit: Unit) -> tuple[Tensor, Tensor]:
        patches = self._scale.patches(self._ops, unit, self._size)
        if not self._is_flexible:
            return patches, self._positions
        side, grid = math.isqrt(len(self._positions)), [n // self._size for n in unit.pixels.shape[1:3]]
        table = self._positions.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        table = functional.interpolate(table, grid, mode="bilinear", antialias=True)
        channels_last = patches.view(len(patches), 3, -1).transpose(1, 2).flatten(1)
        return channels_last, table[0].flatten(1).T.to(self._ops.dtype)


class _AttentionPool:
    def __init__(self, config: SiglipConfig, tower: Weights) -> None:
        ops, width, inner, head = tower.backend, config.width, config.inner_width, tower["head"]
        self._ops, self._heads = ops, config.heads
        self._norm = tower.layer_norm("post_layernorm", width, config.eps)
        weight = head.stored("attention.in_proj_weight", 3 * width, width)
        bias = head.tensor("attention.in_proj_bias", 3 * width)
        probe = head.tensor("probe", 1, 1, width)[0]
        self._query = ops.linear(probe, Linear(ops.pack(weight[:width]), bias[:width])).clone()
        self._keys_and_values = Linear(ops.pack(weight[width:]), bias[width:])
        self._output = head.linear("attention.out_proj", width, width, bias=True)
        self._mlp = Mlp(
            head.layer_norm("layernorm", width, config.eps),
            head.linear("mlp.fc1", inner, width, bias=True),
            config.activation,
            head.linear("mlp.fc2", width, inner, bias=True),
        )

    def __call__(self, x: Tensor, lengths: list[int]) -> Tensor:
        ops, count = self._ops, len(lengths)
        key, value = ops.linear(x, self._keys_and_values, norm=self._norm).chunk(2, dim=1)
        attended = ops.attention(self._query.repeat(count, 1), key, value, self._heads, [1] * count, lengths)
        x = ops.linear(attended, self._output)
        return self._mlp(ops, x, residual=x)
