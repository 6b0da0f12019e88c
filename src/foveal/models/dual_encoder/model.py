"""Two towers, and no decoder."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.layers.no_decoder import NoDecoder
from foveal.layers.vision import CLIP_SCALE, PixelScale
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.models.dual_encoder.config import CLIP, SIGLIP, tower_settings
from foveal.models.dual_encoder.towers import ClipTower, SiglipTower, TextTower
from foveal.models.family import Model

_Tower: TypeAlias = Callable[[Sequence[Unit]], Tensor]


def load_siglip(checkpoint: Checkpoint, weights: Weights, *, is_flexible: bool = False) -> Model:
    vision, text = (tower_settings(checkpoint, SIGLIP, tower) for tower in ("vision", "text"))
    scale, width = PixelScale.parse(checkpoint.processor_settings()), vision["hidden_size"]
    pictures = SiglipTower(vision, scale, weights["vision_model"], is_flexible=is_flexible)
    projection = weights.linear("text_model.head", width, text["hidden_size"], bias=True)
    texts = TextTower(text, weights["text_model"], projection, causal=False)
    return _model(pictures, texts, text, width, weights)


def load_clip(checkpoint: Checkpoint, weights: Weights) -> Model:
    vision, text = (tower_settings(checkpoint, CLIP, tower) for tower in ("vision", "text"))
    scale = PixelScale.parse(checkpoint.processor_settings(), *CLIP_SCALE)
    width = checkpoint.config.get("projection_dim", 512)
    projection = weights.linear("visual_projection", width, vision["hidden_size"], bias=False)
    pictures = ClipTower(vision, scale, weights["vision_model"], projection)
    projection = weights.linear("text_projection", width, text["hidden_size"], bias=False)
    texts = TextTower(text, weights["text_model"], projection, causal=True)
    return _model(pictures, texts, text, width, weights)


def _model(pictures: _Tower, texts: _Tower, text: Json, width: int, weights: Weights) -> Model:
    weights.leave_out_tensors(["logit_scale", "logit_bias"])  # They turn a cosine into training's logit.

    def encode(units: Sequence[Unit]) -> Tensor:
        rows: dict[Unit, Tensor] = {}
        for tower, reads_text in ((pictures, False), (texts, True)):
            if own := [unit for unit in units if bool(unit.arrays) == reads_text]:
                rows.update(zip(own, tower(own), strict=True))
        return torch.stack([rows[unit] for unit in units])

    return Model(NoDecoder(weights, width, text["vocab_size"], text["max_position_embeddings"]), encode)
