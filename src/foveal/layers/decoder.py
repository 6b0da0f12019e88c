"""The text decoder that all families share: pre-RMSNorm, grouped-query attention, a gated MLP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveal.checkpoint import Json
from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.mlp import Mlp
from foveal.layers.rotary import text_rotary
from foveal.layers.weights import Weights
from foveal.lora.sites import Cut
from foveal.ops.backend import Activation, Batch, Heads, Linear, Packed, RotaryTable


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    inner_width: int
    depth: int
    heads: Heads
    eps: float
    activation: Activation
    rotary: RotaryTable
    max_positions: int
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False

    @classmethod
    def parse(cls, config: Json) -> Self:
        """From Llama's field names, with Llama's defaults for those left out."""
        if config.get("use_sliding_window"):
            raise CheckpointError("use_sliding_window is not supported.")
        width, query_heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
        heads = Heads(
            query_heads,
            config.get("num_key_value_heads") or query_heads,
            config.get("head_dim") or width // query_heads,
        )
        return cls(
            vocab_size=config.get("vocab_size", 32000),
            width=width,
            inner_width=config.get("intermediate_size", 11008),
            depth=config.get("num_hidden_layers", 32),
            heads=heads,
            eps=config.get("rms_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "silu")),
            rotary=text_rotary(config, heads.dim),
            max_positions=config.get("max_position_embeddings", 2048),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=config.get("attention_bias", False),
            output_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


class Deepstack(NamedTuple):
    """`features[i]`, [len(rows), width], is added to `rows` of the output of this stage's layer i."""

    rows: Tensor
    features: Sequence[Tensor]


class _Layer:
    def __init__(self, config: DecoderConfig, weights: Weights, held: bool) -> None:
        """A layer that another stage holds is only checked, and numbered for adapters."""
        width, inner, heads, eps = config.width, config.inner_width, config.heads, config.eps
        attention, mlp = weights["self_attn"].quantized(), weights["mlp"].quantized()
        query_width, key_width = heads.query * heads.dim, heads.key_value * heads.dim
        queries, keys = (weights.shard.part(count, heads.dim) for count in (heads.query, heads.key_value))
        inners, everything = weights.shard.part(inner), slice(None)

        def linear(scope: Weights, outputs: Mapping[str, int], inputs: int, cut: Cut, bias: bool) -> Linear:
            return scope.cut(outputs, inputs, cut if held else None, bias=bias)

        self.norm = weights.rms_norm("input_layernorm", width, eps)
        qkv = {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}
        self.qkv = linear(attention, qkv, width, Cut([queries, keys, keys]), config.qkv_bias)
        self.query_norm = attention.rms_norm("q_norm", heads.dim, eps) if config.qk_norm else None
        self.key_norm = attention.rms_norm("k_norm", heads.dim, eps) if config.qk_norm else None
        self.output = linear(
            attention, {"o_proj": width}, query_width, Cut([everything], queries), config.output_bias
        )
        self.mlp = Mlp(
            norm=weights.rms_norm("post_attention_layernorm", width, eps),
            first=linear(mlp, {"gate_proj": inner}, width, Cut([inners]), config.mlp_bias),
            activation=config.activation,
            up=linear(mlp, {"up_proj": inner}, width, Cut([inners]), config.mlp_bias),
            last=linear(mlp, {"down_proj": width}, inner, Cut([everything], inners), config.mlp_bias),
        )


class Decoder:
    """Holds the share that its weights' `shard` names, so that families know nothing of ranks."""

    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        """`body` has `embed_tokens`, `layers` and `norm`; `head` has the output embedding's `weight`."""
        self.config = config
        self.shard = shard = body.shard
        shard.check(config.heads, config.depth)
        self.own_heads, own_layers = shard.heads(config.heads), shard.layers(config.depth)
        self.own_depth = len(own_layers)
        self._ops = body.backend
        earlier = set(body.sites.by_name.values())
        self._embedding, output = _embeddings(config, body["embed_tokens"], head)
        has_head = config.tied or "weight" in head  # embedding models have none
        site = head.new_site({"": config.vocab_size}, config.width) if has_head else -1
        if not shard.samples:
            head.sites.cuts[site] = None
        self._head = None if output is None else Linear(output, site=site)
        self.missing_head = None if has_head else head.name_of("weight")
        layers = [_Layer(config, body[f"layers.{i}"], i in own_layers) for i in range(config.depth)]
        self._layers = [layers[index] for index in own_layers]
        self._norm = body.rms_norm("norm", config.width, config.eps)
        body.sites.of_decoder.update(site.index for site in set(body.sites.by_name.values()) - earlier)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._embedding, token_ids)

    def forward(
        self, x: Tensor, batch: Batch, caches: Sequence[Packed], side: Deepstack | None = None
    ) -> Tensor:
        """From embeddings to final hidden states, both [rows, width], or one stage's part of that way."""
        ops, heads, all_reduce = self._ops, self.own_heads, self.shard.all_reduce
        adds_residual = self.shard.tensor_rank == 0  # once, as the ranks' results are summed
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            qkv = ops.linear(x, layer.qkv, norm=layer.norm)
            attended = ops.paged_attention(qkv, cache, heads, batch, layer.query_norm, layer.key_norm)
            x = ops.linear(attended, layer.output, residual=x if adds_residual else None)
            x = all_reduce(x) if all_reduce else x
            x = layer.mlp(ops, x, residual=x if adds_residual else None)
            x = all_reduce(x) if all_reduce else x
            if side is not None and index < len(side.features):
                x = ops.add_rows(x, side.rows, side.features[index])
        return ops.norm(x, self._norm) if self.shard.samples else x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self._language_head())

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
    if config.tied:
        # A tied matrix may be saved under either name, or both. Two that differ are two matrices.
        saved = [scope.stored("weight", *shape) for scope in (inputs, outputs) if "weight" in scope]
        first, last = (saved[0], saved[-1]) if saved else (inputs.stored("weight", *shape),) * 2
        if shard.embeds and (first is last or torch.equal(first, last)):
            both = ops.pack_quantized(last)
            return both, both if shard.samples else None
    else:
        first = inputs.stored("weight", *shape)
        if "weight" not in outputs:
            return ops.pack(first) if shard.embeds else None, None
        last = outputs.stored("weight", *shape)
    return ops.pack(first) if shard.embeds else None, ops.pack_quantized(last) if shard.samples else None
