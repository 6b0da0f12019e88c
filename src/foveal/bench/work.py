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
from foveal.models.registry import family_of
from foveal.ops.backend import Linear
from foveal.ops.coded import Matrix
from foveal.ops.selection import select_backend
from foveal.ops.torch_backend import TorchBackend
from foveal.worker.loading import weights_of


class _Counter(TorchBackend):
    products = 0
    expert_shapes: Sequence[tuple[int, int]] = ()  # of one expert in each layer

    def pack_experts(self, experts: Iterable[tuple[Matrix, Matrix, Matrix]]) -> None:
        self.expert_shapes = [
            *self.expert_shapes,
            *((len(x), x.shape[1]) for x in next(iter(experts))),
        ]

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
    def __init__(self, checkpoint: Checkpoint, quantization: str | None) -> None:
        family, self._ops = family_of(checkpoint), _Counter("meta")
        weights = weights_of(checkpoint.tensors(), family, self._ops)
        self._model = family.model(checkpoint, weights)
        config, sites = self._model.decoder.config, weights.sites
        layers = {name: site for name, site in sites.by_name.items() if site.index in sites.of_decoder}
        shapes, coded = [(s.outputs, s.inputs) for s in layers.values()], weights.coded_forms()
        text = text_settings(checkpoint.config)
        shapes += [*self._ops.expert_shapes] * (
            text.get("num_experts_per_tok") or text.get("top_k_experts") or 0
        )
        native = select_backend("cpu", "auto", quantization)
        forms = [coded.get(f"{name}.weight") for name in layers]
        forms += [next((own for name, own in coded.items() if ".experts." in name), None)] * (
            len(shapes) - len(forms)
        )
        self._bytes = sum(
            native.coded_bytes(*shape, own) if own else native.quantized_bytes(*shape)
            for shape, own in zip(shapes, forms, strict=True)
        )
        self._weights = sum(outputs * inputs for outputs, inputs in shapes)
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
