"""A SigLIP tower that merges patches part way through and again at its end, and Qwen3.5's decoder."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder
from foveal.layers.mlp import Mlp
from foveal.layers.siglip import Siglip, siglip_block
from foveal.layers.vision import PixelScale, mean_of_runs, patch_places
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Model
from foveal.models.minicpmv4_6.processor import tower_config
from foveal.models.qwen3_5.decoder import DRAFT_HEAD, hybrid_decoder
from foveal.ops.backend import Activation, Lengths

_WINDOW = 4  # patches that a merger joins: two by two


def _merger(weights: Weights, widths: Sequence[int], eps: float, activation: Activation) -> Mlp:
    """`widths` are those of its input, its inner layer and its output."""
    first, last = (weights.linear(f"linear_{n}", widths[n], widths[n - 1], bias=True) for n in (1, 2))
    return Mlp(weights.layer_norm("pre_norm", widths[0], eps), first, activation, last)


class _Encoder:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, output_width: int) -> None:
        config, self._ops = checkpoint.config, weights.backend
        self._config = tower = tower_config(config)
        self._merging_block = config.get("insert_layer_id", 6)
        kernels = (config.get("merge_kernel_size"), config["vision_config"].get("window_kernel_size"))
        if config.get("merger_times", 1) != 1 or any(size not in (None, [2, 2]) for size in kernels):
            raise CheckpointError("Only merger_times=1 and kernel sizes of 2 by 2 are supported.")
        if not 0 <= self._merging_block < tower.depth:
            raise CheckpointError(f"insert_layer_id must name one of the tower's {tower.depth} blocks.")
        self._scale = PixelScale.parse(checkpoint.processor_settings())
        video = checkpoint.processor_settings("video_processor")
        if video and [*PixelScale.parse(video).mean, *PixelScale.parse(video).std] != [
            *self._scale.mean,
            *self._scale.std,
        ]:
            raise CheckpointError(
                "The video processor's image_mean and image_std must be the image processor's."
            )
        self._tower = Siglip(tower, weights["vision_tower"])
        scope, joined = weights["vision_tower.vit_merger"].of_block(), _WINDOW * tower.width
        early = _merger(scope, (joined, _WINDOW * tower.inner_width, tower.width), tower.eps, "gelu_tanh")
        self._window = siglip_block(tower, scope, early)
        self._merger = _merger(weights["merger.mlp.0"], (joined, joined, output_width), 1e-6, "gelu")

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        runs = groupby(units, key=lambda unit: unit.cost > _WINDOW * unit.rows)
        return torch.cat([self._encode(list(run), merges_twice) for merges_twice, run in runs])

    def _encode(self, units: Sequence[Unit], merges_twice: bool) -> Tensor:
        patches, ids = zip(*(self._in_merging_order(unit, merges_twice) for unit in units), strict=True)
        merge = self._merge_early if merges_twice else None
        x = self._tower(torch.cat(patches), torch.cat(ids), [len(each) for each in ids], merge)
        return self._merger(self._ops, x.view(-1, _WINDOW * x.shape[1]))

    def _merge_early(self, block: int, x: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        if block != self._merging_block:
            return x, lengths
        x = self._window.attend(self._ops, x, [_WINDOW] * (len(x) // _WINDOW))
        mean = mean_of_runs(x, _WINDOW).to(x.dtype)
        merged = self._window.mlp(self._ops, x.view(len(mean), -1), residual=mean)
        return merged, [length // _WINDOW for length in lengths]

    def _in_merging_order(self, unit: Unit, merges_twice: bool) -> tuple[Tensor, Tensor]:
        """Its patches, and their rows of the position table. Each merger joins four that lie side by side."""
        size, side = self._config.patch_size, self._config.side
        rows, columns = (length // size for length in unit.pixels.shape[1:3])
        if merges_twice:
            windows = patch_places(rows // 4, columns // 4, 2)
            places = (2 * windows[..., None] + patch_places(1, 1, 2)[:, None]).flatten(1)
        else:
            places = patch_places(rows // 2, columns // 2, 2)
        # In float32, whose rounding moves some patches to the next entry.
        edges = torch.arange(1 / side, 1, 1 / side, dtype=torch.float32)
        down, across = torch.searchsorted(
            edges, places.float() / torch.tensor([[rows], [columns]]), right=True
        )
        patches = self._ops.take_rows(
            self._scale.patches(self._ops, unit, size), places[0] * columns + places[1]
        )
        return patches, down * side + across


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    weights[DRAFT_HEAD].leave_out()
    config, layers = hybrid_decoder(checkpoint.config, has_axes=False)
    decoder = Decoder(config, weights["model.language_model"], weights["lm_head"], layers)
    return Model(decoder, _Encoder(checkpoint, weights["model"], config.width))
