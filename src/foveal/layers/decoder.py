"""The text decoder that all families share: embeddings, a list of layers, a norm and the head."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from foveal.errors import CheckpointError, ConfigError
from foveal.layers.decoder_config import DecoderConfig
from foveal.layers.layer import FullAttentionSpec, Layer, llama_layer
from foveal.layers.weights import Weights
from foveal.ops.backend import (
    Batch,
    Linear,
    Packed,
    RotaryTable,
    StateShape,
)
from foveal.ops.coded import as_floats

__all__ = ["Decoder", "DecoderConfig", "Deepstack", "LayerInputs"]


class Deepstack(NamedTuple):
    """`features[i]`, [len(rows), width], is added to `rows` of the output of this stage's layer i."""

    rows: Tensor
    features: Sequence[Tensor]


class LayerInputs(Protocol):
    width: int

    def __call__(self, token_ids: Tensor, unit_rows: Tensor, x: Tensor) -> Sequence[Tensor]:
        """[rows, width] for each layer, from a step's tokens, those that are units', and its embeddings."""


class Decoder:
    """Holds the share that its weights' `shard` names, so that families know nothing of ranks."""

    def __init__(
        self,
        config: DecoderConfig,
        body: Weights,
        head: Weights,
        layers: Sequence[Callable[[Weights], Layer]] | None = None,
        layer_inputs: Callable[[Weights], LayerInputs] | None = None,
    ) -> None:
        """`body` has `embed_tokens`, `layers` and `norm`; `head` has the output embedding's `weight`.

        `layers[i]` makes a layer from the tensors under `layers.i`. By default all are Llama's.
        """
        layers = [lambda weights: llama_layer(config, weights)] * config.depth if layers is None else layers
        if len(layers) != config.depth:
            raise CheckpointError(f"The config has {config.depth} layers, but {len(layers)} are listed.")
        self.config, self._ops = config, body.backend
        self.shard = shard = body.shard
        own = shard.layers(config.depth)
        sites, embedding = body.sites, body["embed_tokens"]
        earlier, earlier_tensors = set(sites.by_name.values()), set(sites.tensors)
        self._embedding, output = body.shared(["embed_tokens"], lambda: _embeddings(config, embedding, head))
        has_head = config.tied or "weight" in head  # embedding models have none
        site = head.new_site({"": config.vocab_size}, config.width) if has_head else -1
        if not shard.samples:
            head.sites.cuts[site] = None
        self._head = None if output is None else Linear(output, site=site)
        self.missing_head = None if has_head else head.name_of("weight")
        # A reranker may keep only its head's rows for "yes" and "no".
        self._verdict = head.float32("verdict", 2, config.width) if "verdict" in head else None
        self.can_score = has_head or self._verdict is not None
        made = [make(body[f"layers.{i}"].of_layer(held=i in own)) for i, make in enumerate(layers)]
        self._layers, self.own_depth = [made[index] for index in own], len(own)
        self.cache_specs = [layer.cache_spec for layer in self._layers]
        self.attention_specs = [spec for spec in self.cache_specs if isinstance(spec, FullAttentionSpec)]
        self.rotary_tables = [*dict.fromkeys([config.rotary, *(s.rotary for s in self.attention_specs)])]
        kinds = [each.cache_spec.kind for each in made if isinstance(each.cache_spec, FullAttentionSpec)]
        self.sees_spans = any(kind.sees_spans for kind in kinds)
        if shard.stages > 1 and (layer_inputs or any(kind.source is not None for kind in kinds)):
            raise ConfigError(
                "This model's layers share caches or have embeddings of their own, so pipeline_parallel_size "
                "must be 1. Use tensor_parallel_size."
            )
        self.layer_inputs = layer_inputs(body) if layer_inputs else None
        norm = body.rms_norm(config.names.final_norm, config.width, config.eps, config.norm_offset)
        self._norm = replace(norm, centered=config.centered_norms)
        sites.of_decoder.update(site.index for site in set(sites.by_name.values()) - earlier)
        sites.fixed_tensors |= sites.tensors.keys() - earlier_tensors - sites.embeddings.keys()

    def with_embeddings(self, inputs: Tensor | None = None, outputs: Tensor | None = None) -> Self:
        """The same layers, between other embeddings. Replacing one of a tied pair unties them, as in PEFT."""
        other = copy.copy(self)
        if inputs is not None and self.shard.embeds:
            other._embedding = self._ops.pack(inputs)
        if outputs is not None and self._head is not None:
            other._head = replace(self._head, weight=self._ops.pack_quantized(outputs))
        return other

    @property
    def page_bytes(self) -> int:
        """Of one page, in all of this rank's layers."""
        return sum(spec.page_bytes(self._ops) for spec in self.attention_specs)

    @property
    def state_bytes(self) -> int:
        """Of one recurrent state, in all of this rank's layers."""
        return sum(self._ops.state_bytes(spec) for spec in self.cache_specs if isinstance(spec, StateShape))

    def new_caches(self, pages: int, states: int) -> list[Packed]:
        caches: list[Packed] = []
        for spec in self.cache_specs:
            if isinstance(spec, FullAttentionSpec):
                source = spec.kind.source
                caches.append(spec.new_cache(self._ops, pages) if source is None else caches[source])
            else:
                caches.append(spec and self._ops.new_states(states, spec))
        return caches

    def embed(self, token_ids: Tensor) -> Tensor:
        rows, scale = self._ops.embed(self._embedding, token_ids), self.config.embedding_scale
        if self.config.normed_embeddings:
            rows = self._ops.norm(rows, replace(self._norm, weight=torch.ones_like(self._norm.weight)))
        return rows if scale == 1 else rows * scale

    def rotations(self, positions: Tensor) -> dict[RotaryTable, Tensor]:
        turns = {table: self._ops.rotation(positions, table) for table in self.rotary_tables}
        return {table: own if table.gain == 1 else own * table.gain for table, own in turns.items()}

    def forward(
        self, x: Tensor, batch: Batch, caches: Sequence[Packed], side: Deepstack | None = None
    ) -> Tensor:
        """From embeddings to final hidden states, both [rows, width], or one stage's part of that way."""
        ops = self._ops
        batches = {table: replace(batch, rotations={table: own}) for table, own in batch.rotations.items()}
        if self.config.input_scale != 1 and self.shard.stage == 0:
            x = ops.rowwise(x, scale=self.config.input_scale)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            spec = layer.cache_spec
            x = layer.mixer(
                ops, x, batches[spec.rotary] if isinstance(spec, FullAttentionSpec) else batch, cache, x
            )
            x = layer.feed_forward(ops, x, x)
            if layer.takes_input:
                x = layer.takes_input(ops, x, batch.layer_inputs[index])
            if side is not None and index < len(side.features):
                x = ops.add_rows(x, side.rows, side.features[index])
        return ops.norm(x, self._norm) if self.shard.samples else x

    def logits(self, hidden: Tensor, best: int | None = None) -> Tensor:
        """With `best`, only that many of each row's largest need be exact."""
        ops, head = self._ops, self._language_head()
        if self.config.logit_scale != 1:  # The head has no bias, and its input is the narrower.
            hidden = ops.rowwise(hidden, scale=self.config.logit_scale)
        if self.config.logit_cap:  # It can round two logits to one, so their order is no guide.
            return ops.rowwise(ops.linear(hidden, head), cap=self.config.logit_cap)
        return ops.linear(hidden, head) if best is None else ops.best_logits(hidden, head, best)

    def verdict_logits(self, hidden: Tensor, yes: int, no: int) -> Tensor:
        """Of those two tokens, after one row."""
        if self._verdict is None:
            return self.logits(hidden)[0].float()[[yes, no]]
        return (self._verdict.double() * hidden).sum(dim=1).float()

    def output_embeddings(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._language_head().weight, token_ids)

    def _language_head(self) -> Linear:
        if self._head is None:
            raise CheckpointError(f"The checkpoint lacks the tensor {self.missing_head}.")
        return self._head


def _embeddings(
    config: DecoderConfig, inputs: Weights, outputs: Weights
) -> tuple[Packed | None, Packed | None]:
    """The input embedding goes to the first rank, and the output embedding to the last."""
    ops, shard, shape = inputs.backend, inputs.shard, (config.vocab_size, config.width)
    sites, names = inputs.sites, (inputs.name_of("weight"), outputs.name_of("weight"))
    sites.embeddings |= zip(names, ("inputs", "outputs"), strict=True)
    if config.tied:
        # A tied matrix may be saved under either name, or both. Two that differ are two matrices.
        saved = [scope.weight("weight", *shape) for scope in (inputs, outputs) if "weight" in scope]
        first, last = (saved[0], saved[-1]) if saved else (inputs.weight("weight", *shape),) * 2
        for name, twin in (names, reversed(names)):
            sites.tensors[name] = sites.tensors.get(name) or sites.tensors[twin]
        if shard.embeds and (first is last or torch.equal(as_floats(first), as_floats(last))):
            both = ops.pack_as("quantized", last)
            return both, both if shard.samples else None
    else:
        first = inputs.weight("weight", *shape)
        if "weight" not in outputs:
            return ops.pack_as("plain", first) if shard.embeds else None, None
        last = outputs.weight("weight", *shape)
    return (
        ops.pack_as("plain", first) if shard.embeds else None,
        ops.pack_as("quantized", last) if shard.samples else None,
    )
