"""A SigLIP tower, a connector that folds blocks of patches into tokens, and a Llama decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.siglip import Siglip, SiglipConfig
from foveal.layers.vision import PixelScale, capture_method
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Model
from foveal.ops.backend import Lengths


class _Encoder:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, output_width: int) -> None:
        self._ops = weights.backend
        self._tower_config = tower = SiglipConfig.parse(checkpoint.config.get("vision_config") or {})
        self._block: int = checkpoint.config.get("scale_factor", 2)
        self._scale = PixelScale.parse(checkpoint.processor_settings())
        self._tower = Siglip(tower, weights["vision_model"])
        self._projection = weights.linear(
            "connector.modality_projection.proj", output_width, tower.width * self._block**2, bias=False
        )
        # Patches go through the tower in the connector's order, block by block, which attention allows.
        blocks = tower.side // self._block
        ids = torch.arange(tower.side**2).view(blocks, self._block, blocks, self._block)
        self._position_ids = ids.transpose(1, 2).flatten()
        self._captured = capture_method(self._ops, self._forward, group=self._block**2)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        ops, tower = self._ops, self._tower_config
        return self._captured(
            sum(unit.rows for unit in units),
            torch.cat([self._scale.patches(ops, unit, tower.patch_size, self._block) for unit in units]),
            self._position_ids.repeat(len(units)),
            [tower.side**2] * len(units),
        )

    def _forward(self, patches: Tensor, position_ids: Tensor, lengths: Lengths) -> Tensor:
        x = self._tower(patches, position_ids, lengths)
        return self._ops.linear(x.view(-1, x.shape[1] * self._block**2), self._projection)


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = checkpoint.config
    text = {**config.get("text_config", {}), "tie_word_embeddings": config.get("tie_word_embeddings", False)}
    if text.get("model_type", "llama") != "llama":
        raise CheckpointError(
            f"text_config.model_type={text['model_type']!r} is not supported (supported: llama)."
        )
    decoder = Decoder(DecoderConfig.parse(text), weights["model.text_model"], weights["lm_head"])
    return Model(decoder, _Encoder(checkpoint, weights["model"], decoder.config.width))
