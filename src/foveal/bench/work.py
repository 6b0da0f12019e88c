"""Counts the arithmetic in a request, by running the model on tensors that have only shapes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from foveal.bench.workloads import Work
from foveal.core.outputs import RequestOutput
from foveal.core.units import Unit
from foveal.layers.decoder_config import text_settings
from foveal.loader.checkpoint import Checkpoint
from foveal.models.family import Family
from foveal.ops.backend import Backend, Linear, Packed, Role
from foveal.ops.coded import Matrix, form_of
from foveal.ops.selection import select_backend
from foveal.ops.torch_backend import TorchBackend
from foveal.worker.loading import weights_of


class _Counter(TorchBackend):
    def __init__(self, native: Backend) -> None:
        super().__init__("meta")
        self._native = native
        self.products = 0
        self.dense_bytes = 0  # of the decoder's matrices that every token reads
        self.expert_bytes = self.expert_weights = 0  # of one expert in each layer

    def pack_as(self, role: Role, *parts: Matrix) -> Packed:
        if role in ("quantized", "layer", "sensitive"):
            self.dense_bytes += self._bytes(role, parts)
        return super().pack_as(role, *parts)

    def pack_experts(self, experts: Iterable[tuple[Matrix, Matrix, Matrix]]) -> None:
        first = next(iter(experts))
        self.expert_bytes += self._bytes("expert", first)
        self.expert_weights += sum(len(matrix) * matrix.shape[1] for matrix in first)

    def _bytes(self, role: Role, matrices: Sequence[Matrix]) -> int:
        return sum(self._native.bytes_as(role, len(x), x.shape[1], form_of(x)) for x in matrices)

    def linear(self, x: Tensor, layer: Linear, **fused: Any) -> Tensor:
        self.products += len(x) * layer.weight.numel() * (2 if fused.get("up") else 1)
        return super().linear(x, layer, **fused)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        rotation: Tensor | None = None,
    ) -> Tensor:
        self.products += 2 * query.shape[1] * sum(map(operator.mul, query_lengths, key_lengths))
        return query


class WorkCounter:
    def __init__(self, checkpoint: Checkpoint, family: Family, quantization: str | None) -> None:
        self._ops = _Counter(select_backend("cpu", "auto", quantization))
        weights = weights_of(checkpoint.tensors(), family, self._ops)
        self._model = family.model(checkpoint, weights)
        config, sites = self._model.decoder.config, weights.sites
        layers = [site for site in sites.by_name.values() if site.index in sites.of_decoder]
        text = text_settings(checkpoint.config)
        chosen = text.get("num_experts_per_tok") or text.get("top_k_experts") or 0
        self._bytes = self._ops.dense_bytes + chosen * self._ops.expert_bytes
        self._weights = sum(site.outputs * site.inputs for site in layers) + chosen * self._ops.expert_weights
        self._head = config.vocab_size * config.width
        self._per_key = sum(2 * s.heads.query * s.heads.dim for s in self._model.decoder.attention_specs)

    def work(self, outputs: Sequence[RequestOutput], encoded: Sequence[Unit]) -> Work:
        """Of requests that ran together."""
        self._ops.products = 0
        if encoded and self._model.encode:
            self._model.encode(encoded)
        products, drawn = self._ops.products, len(outputs[0].outputs[0].token_ids)
        for output in outputs:
            first, end = output.num_cached_tokens, len(output.prompt_token_ids) + drawn - 1
            products += (end - first) * (self._weights - self._head + self._per_key * (first + end + 1) // 2)
            products += drawn * self._head
        return Work(2 * products, (drawn - 1) * self._bytes)
