"""Takes the decoder's place in a model whose towers give the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.layers.decoder import Decoder, DecoderConfig, Deepstack
from foveal.layers.weights import Weights
from foveal.ops.backend import Batch, Packed


class NoDecoder(Decoder):
    """It has no weights and no layers. A unit's row passes through as its token's final hidden state."""

    def __init__(self, weights: Weights, width: int, vocab_size: int, max_positions: int) -> None:
        sizes = {"hidden_size": width, "vocab_size": vocab_size, "max_position_embeddings": max_positions}
        self.config = DecoderConfig.parse({**sizes, "num_hidden_layers": 0, "head_dim": 2})
        self._ops, self.shard = weights.backend, weights.shard
        self._head = self._verdict = self.layer_inputs = None
        self.missing_head, self.can_score, self.sees_spans = "lm_head.weight", False, False
        self.own_depth, self.cache_specs, self.attention_specs = 0, [], []
        self.rotary_tables = [self.config.rotary]

    def embed(self, token_ids: Tensor) -> Tensor:
        return torch.zeros(len(token_ids), self.config.width, dtype=self._ops.dtype, device=self._ops.device)

    def forward(
        self, x: Tensor, batch: Batch, caches: Sequence[Packed], side: Deepstack | None = None
    ) -> Tensor:
        return x
