"""A SigLIP tower for slices of any shape, a resampler, and a Qwen2 decoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.siglip import Siglip
from foveal.layers.vision import PixelScale, capture_method
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Model
from foveal.models.minicpmv.config import VisionConfig
from foveal.models.minicpmv.resampler import Resampler
from foveal.ops.backend import Lengths


class _Encoder:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, output_width: int) -> None:
        config, settings = VisionConfig.parse(checkpoint), checkpoint.processor_settings()
        self._ops = weights.backend
        self._tower_config = tower = config.tower
        self._scale = PixelScale.parse(
            {"image_mean": settings.get("norm_mean"), "image_std": settings.get("norm_std")}
        )
        self._tower = Siglip(tower, weights["vpm"])
        if config.drops_last_layer:
            weights[f"vpm.encoder.layers.{tower.depth}"].leave_out()
        self._resampler = Resampler(weights["resampler"], config.queries, tower.width, output_width)
        self._captured = capture_method(self._ops, self._forward, group=1)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        patch, side, queries = self._tower_config.patch_size, self._tower_config.side, self._resampler.queries
        grids = [(unit.pixels.shape[1] // patch, unit.pixels.shape[2] // patch) for unit in units]
        ids = [(buckets(rows, side)[:, None] * side + buckets(columns, side)) for rows, columns in grids]
        return self._captured(
            len(queries) * len(units),
            torch.cat([self._scale.patches(self._ops, unit, patch) for unit in units]),
            torch.cat([grid.flatten() for grid in ids]),
            self._resampler.places(grids),
            [grid.numel() for grid in ids],
            queries.repeat(len(units), 1),
            [len(queries)] * len(units),
        )

    def _forward(
        self, patches: Tensor, ids: Tensor, places: Tensor, lengths: Lengths, queries: Tensor, counts: Lengths
    ) -> Tensor:
        return self._resampler(self._tower(patches, ids, lengths), places, lengths, queries, counts)


def buckets(patches: int, side: int) -> Tensor:
    """Each patch's entry along a side of the position table: i * side // patches, but for float32's slips.

    The model was trained with those slips, which move whole rows at 25 patches, at 49 and at others.
    """
    step = float(torch.tensor(1 / patches, dtype=torch.float32))
    fractions = torch.arange(0, 1 - 1e-6, step, dtype=torch.float32)
    edges = torch.arange(1 / side, 1, 1 / side, dtype=torch.float32)
    return torch.searchsorted(edges, fractions, right=True)


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = replace(DecoderConfig.parse(checkpoint.config), qkv_bias=True)
    decoder = Decoder(config, weights["llm.model"], weights["llm.lm_head"])
    return Model(decoder, _Encoder(checkpoint, weights, config.width))
