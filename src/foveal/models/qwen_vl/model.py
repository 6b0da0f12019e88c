"""A tower with 2-D rotary positions over a picture of any size, a merger, and a Qwen decoder."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.layer import Layer
from foveal.layers.mlp import Mlp
from foveal.layers.rotary import axial_rotary
from foveal.layers.vision import CLIP_SCALE, PixelScale, VisionBlock, capture_method, patch_places
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Model
from foveal.models.qwen.config import windowed_layers
from foveal.models.qwen_vl.config import PAIR, Generation, TowerConfig, decoder_config
from foveal.models.qwen_vl.processor import video_settings
from foveal.ops.backend import Lengths, Norm

_EPS = 1e-6


class _Ordered(NamedTuple):
    """A unit, window by window."""

    patches: Tensor
    places: Tensor  # [2, patches]
    learned: Tensor | None  # [patches, width]
    tokens: Tensor  # each one's number in the unit's own order
    windows: Tensor  # the patches in each


class Encoder:
    def __init__(self, config: TowerConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self._config, self._ops = config, weights.backend
        is_third, width = config.generation == "3", config.width
        self._image_scale = PixelScale.parse(checkpoint.processor_settings(), *CLIP_SCALE)
        self._video_scale = PixelScale.parse(video_settings(checkpoint), *(() if is_third else CLIP_SCALE))
        kernel = (3, PAIR, config.patch_size, config.patch_size)
        self._patch = weights.linear("patch_embed.proj", width, kernel, bias=is_third)
        self._table = weights.tensor("pos_embed.weight", config.table_side**2, width) if is_third else None
        self._rotary = axial_rotary(width // config.heads, config.theta)
        self._blocks = [
            _block(config, weights[f"blocks.{index}"].of_block()) for index in range(config.depth)
        ]
        self._norm = _norm(config, weights["merger"], "norm" if is_third else "ln_q")
        self._merger = _merger(config, weights["merger"], norm=None)
        self._deepstack: dict[int, Mlp] = {}  # by the block whose output it merges
        for index, block in enumerate(config.deepstack_blocks):
            scope = weights[f"deepstack_merger_list.{index}"]
            norm = scope.layer_norm("norm", width * config.merge**2, _EPS)
            self._deepstack[block] = _merger(config, scope, norm)
        self._captured = capture_method(self._ops, self._forward, group=config.merge**2)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        patches, places, learned, tokens, windows = zip(*map(self._in_window_order, units), strict=True)
        *firsts, rows = accumulate((unit.rows for unit in units), initial=0)
        merged = self._captured(
            rows,
            torch.cat(patches),
            None if self._table is None else torch.cat(learned),
            self._ops.rotation(torch.cat(places, dim=1), self._rotary),
            [len(each) for each in patches],
            torch.cat(windows).tolist(),
        )
        order = torch.cat([first + own for first, own in zip(firsts, tokens, strict=True)])
        return self._ops.take_rows(merged, order.argsort())

    def _forward(
        self, patches: Tensor, learned: Tensor | None, rotation: Tensor, units: Lengths, windows: Lengths
    ) -> Tensor:
        ops, config = self._ops, self._config
        token_width, deepstack = config.width * config.merge**2, []
        x = ops.linear(patches, self._patch, residual=learned)
        for index, block in enumerate(self._blocks):
            x = block(ops, x, windows if index in config.windowed_blocks else units, rotation)
            if index in self._deepstack:
                deepstack.append(self._deepstack[index](ops, x.view(-1, token_width)))
        merged = self._merger(ops, ops.norm(x, self._norm).view(-1, token_width))
        return torch.cat([merged, *deepstack], dim=1)

    def _in_window_order(self, unit: Unit) -> _Ordered:
        config, group = self._config, self._config.merge**2
        rows, columns = (side // config.token_side for side in unit.pixels.shape[1:3])
        tokens, windows = _window_order(rows, columns, config.window or max(rows, columns))
        order = (tokens[:, None] * group + torch.arange(group)).flatten()
        places = patch_places(rows, columns, config.merge)[:, order]
        patches = self._ops.take_rows(self._patches(unit), order)
        return _Ordered(patches, places, self._learned(places), tokens, windows * group)

    def _patches(self, unit: Unit) -> Tensor:
        """[patches, channel * frame * y * x]. An image is a pair of equal frames, of which one is kept."""
        frames, size = len(unit.pixels), self._config.patch_size
        scale = self._video_scale if frames == PAIR else self._image_scale
        patches = scale.patches(self._ops, unit, size, self._config.merge)
        return patches.view(-1, 3, frames, size * size).expand(-1, -1, PAIR, -1).flatten(1)

    def _learned(self, places: Tensor) -> Tensor | None:
        """[patches, width], from the table stretched over the unit corner to corner."""
        if self._table is None:
            return None
        side, (height, width) = self._config.table_side, (places.amax(dim=1) + 1).tolist()
        table = self._table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = functional.interpolate(table, (height, width), mode="bilinear", align_corners=True)
        by_place = stretched[0].flatten(1).T.to(self._ops.dtype)
        return self._ops.take_rows(by_place, places[0] * width + places[1])


def _window_order(rows: int, columns: int, side: int) -> tuple[Tensor, Tensor]:
    """The tokens window by window, and how many each window has. Those at the edges are smaller."""
    across = -(-columns // side)
    windows = (torch.arange(rows)[:, None] // side * across + torch.arange(columns) // side).flatten()
    return windows.argsort(stable=True), windows.bincount()


def _norm(config: TowerConfig, weights: Weights, name: str) -> Norm:
    return (weights.rms_norm if config.generation == "2.5" else weights.layer_norm)(name, config.width, _EPS)


def _block(config: TowerConfig, weights: Weights) -> VisionBlock:
    width, inner, mlp = config.width, config.inner_width, weights["mlp"]
    first, up, last = {
        "2": ("fc1", None, "fc2"),
        "2.5": ("gate_proj", "up_proj", "down_proj"),
        "3": ("linear_fc1", None, "linear_fc2"),
    }[config.generation]
    return VisionBlock(
        norm=_norm(config, weights, "norm1"),
        qkv=weights.linear("attn.qkv", 3 * width, width, bias=True),
        heads=config.heads,
        output=weights.linear("attn.proj", width, width, bias=True),
        mlp=Mlp(
            norm=_norm(config, weights, "norm2"),
            first=mlp.linear(first, inner, width, bias=True),
            activation=config.activation,
            up=mlp.linear(up, inner, width, bias=True) if up else None,
            last=mlp.linear(last, width, inner, bias=True),
        ),
    )


def _merger(config: TowerConfig, weights: Weights, norm: Norm | None) -> Mlp:
    """From a token's patches side by side to the decoder's width."""
    first, last = ("linear_fc1", "linear_fc2") if config.generation == "3" else ("mlp.0", "mlp.2")
    width = config.width * config.merge**2
    return Mlp(
        norm=norm,
        first=weights.linear(first, width, width, bias=True),
        activation="gelu",  # `hidden_act` is for the blocks only
        last=weights.linear(last, config.output_width, width, bias=True),
    )


def load(generation: Generation, checkpoint: Checkpoint, weights: Weights) -> Model:
    tower = TowerConfig.parse(generation, checkpoint.config)
    config = decoder_config(generation, checkpoint.config)
    settings = {"max_window_layers": 80, **text_settings(checkpoint.config)}
    layers = None if generation == "3" else windowed_layers(config, settings)
    return assemble(tower, config, layers, checkpoint, weights)


def assemble(
    tower: TowerConfig,
    text: DecoderConfig,
    layers: Sequence[Callable[[Weights], Layer]] | None,
    checkpoint: Checkpoint,
    weights: Weights,
) -> Model:
    if tower.output_width != text.width:
        raise CheckpointError(f"The tower gives {tower.output_width} values a token, not {text.width}.")
    taps = tower.deepstack_blocks
    if len(set(taps) & set(range(tower.depth))) != len(taps) or len(taps) > text.depth:
        raise CheckpointError(
            f"deepstack_visual_indexes={list(taps)} must name distinct blocks of the tower's {tower.depth}, "
            f"and no more than the decoder's {text.depth} layers."
        )
    decoder = Decoder(text, weights["model"], weights["lm_head"], layers)
    return Model(decoder, Encoder(tower, checkpoint, weights["visual"]), planes=1 + len(taps))
