"""Windowed and global layers, of which the last may share caches, with embeddings or experts of their own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import GLOBAL, WINDOWED, mostly_windowed, text_settings
from foveal.layers.experts import ExpertSizes, read_experts
from foveal.layers.layer import Attention, GatedMlp, Layer, with_output_norm
from foveal.layers.rotary import layer_rotary
from foveal.layers.vision import norm_heads
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.ops.backend import AttentionKind, Backend, Experts, Heads, Norm, RotaryTable

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        WINDOWED: {"rope_theta": 1e4},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


class _FeedForward:
    """A dense MLP, with any experts beside it."""

    def __init__(
        self, config: DecoderConfig, sizes: ExpertSizes | None, scale: float, weights: Weights
    ) -> None:
        def norm(name: str) -> Norm:
            return weights.rms_norm(name, config.width, config.eps)

        self._shard, self._scale = weights.shard, scale
        self._mlp = GatedMlp(config, weights, norm="pre_feedforward_layernorm")
        self._norm, self._experts = norm("post_feedforward_layernorm"), None
        if sizes:
            gain = weights.float32("router.scale", config.width) / math.sqrt(config.width)
            self._router_norm = Norm(gain, None, config.eps, centered=False)
            self._router = weights.unquantized().linear("router.proj", sizes.count, config.width, bias=False)
            self._experts = Experts(
                read_experts(weights, sizes, config.width),
                sizes.chosen,
                norm("pre_feedforward_layernorm_2"),
                config.activation,
                weights.float32("router.per_expert_scale", sizes.count),
            )
            self._dense_norm, self._sparse_norm = (norm(f"post_feedforward_layernorm_{n}") for n in (1, 2))

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        y = self._mlp(ops, x, None)
        if self._experts:
            scores = ops.linear(x, self._router, norm=self._router_norm)
            sparse = self._shard.summed(ops.moe(x, self._experts, scores, None, None))
            y = ops.rowwise(sparse, norm=self._sparse_norm, residual=ops.norm(y, self._dense_norm))
        return ops.rowwise(y, norm=self._norm, residual=residual, scale=self._scale)


class _InputGate:
    """Mixes a layer's own embedding into its output."""

    def __init__(self, config: DecoderConfig, width: int, scale: float, weights: Weights) -> None:
        self._activation, self._scale = config.activation, scale
        self._gate = weights.linear("per_layer_input_gate", width, config.width, bias=False)
        self._projection = weights.linear("per_layer_projection", config.width, width, bias=False)
        self._norm = weights.rms_norm("post_per_layer_input_norm", config.width, config.eps)

    def __call__(self, ops: Backend, x: Tensor, own: Tensor) -> Tensor:
        gated = ops.rowwise(ops.linear(x, self._gate, activation=self._activation), factor=own)
        return ops.rowwise(
            ops.linear(gated, self._projection), norm=self._norm, residual=x, scale=self._scale
        )


class _LayerEmbeddings:
    """Their table is half of a small model and is only looked up, so it stays in its file."""

    def __init__(self, config: DecoderConfig, text: Json, weights: Weights) -> None:
        self.width: int = text["hidden_size_per_layer_input"]
        self._ops, self._pad, total = (
            weights.backend,
            text.get("pad_token_id") or 0,
            config.depth * self.width,
        )
        if text["vocab_size_per_layer_input"] < config.vocab_size:
            raise CheckpointError("vocab_size_per_layer_input may not be less than vocab_size.")
        self._table = weights.table("embed_tokens_per_layer", text["vocab_size_per_layer_input"], total)
        self._projection = weights.quantized().linear(
            "per_layer_model_projection", total, config.width, bias=False
        )
        self._norm = weights.rms_norm("per_layer_projection_norm", self.width, config.eps)

    def __call__(self, token_ids: Tensor, unit_rows: Tensor, x: Tensor) -> Sequence[Tensor]:
        ops = self._ops
        rows = token_ids.index_fill(0, unit_rows, self._pad)
        looked_up = self._table(rows)
        projected = norm_heads(ops, ops.linear(x, self._projection) * x.shape[1] ** -0.5, self._norm)
        return torch.split(
            (projected + looked_up * math.sqrt(self.width)) * math.sqrt(0.5), self.width, dim=1
        )


def _layer(config: DecoderConfig, experts: ExpertSizes | None, input_width: int, weights: Weights) -> Layer:
    if config.attention.source is not None:  # some checkpoints keep these, though nothing reads them
        weights["self_attn"].leave_out("k_proj", "v_proj", "k_norm")
    attention, scale = Attention(config, weights), float(weights.stored("layer_scalar", 1))
    return Layer(
        with_output_norm(attention, weights.rms_norm("post_attention_layernorm", config.width, config.eps)),
        _FeedForward(config, experts, 1.0 if input_width else scale, weights),
        attention.cache_spec,
        _InputGate(config, input_width, scale, weights) if input_width else None,
    )


def _heads(text: Json, index: int, kind: str) -> Heads:
    """Published configs state the global layers' sizes once, and transformers saves them layer by layer."""
    own: Json = {}
    if "per_layer_config" in text:
        own = {int(key): sizes for key, sizes in (text["per_layer_config"] or {}).items()}.get(index, {})
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise CheckpointError(f"per_layer_config sets {min(others)}, which is not supported.")
    elif kind == GLOBAL:
        count = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
        own = {"head_dim": text["global_head_dim"], "num_key_value_heads": count}
    sizes = (
        own.get(name) or text[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    return Heads(*sizes)


def load_decoder(settings: Json, body: Weights, head: Weights, *, all_see_spans: bool = False) -> Decoder:
    """An image's tokens may see each other in the windowed layers, or with `all_see_spans` in all."""
    text = {**_DEFAULTS, **text_settings({"tie_word_embeddings": True, **settings})}
    if (both_ways := text.get("use_bidirectional_attention")) not in (None, "vision"):
        raise CheckpointError(f"use_bidirectional_attention={both_ways!r} is not supported.")
    base = replace(
        DecoderConfig.parse({**text, "rope_parameters": None}),
        activation=activation_named(text["hidden_activation"]),
        qk_norm=True,
        embedding_scale=math.sqrt(text["hidden_size"]),
        logit_cap=text.get("final_logit_softcapping") or 0.0,
    )
    kinds = text.get("layer_types") or mostly_windowed(base.depth, 6)
    kinds, first_shared = [*kinds[:-1], GLOBAL], base.depth - text["num_kv_shared_layers"]
    sources = {kind: index for index, kind in enumerate(kinds[:first_shared])}  # the last of each kind
    tables: dict[tuple[str, int], RotaryTable] = {}
    configs = []
    for index, kind in enumerate(kinds):
        heads, is_shared = _heads(text, index, kind), index >= first_shared
        attention = AttentionKind(
            window={WINDOWED: text["sliding_window"], GLOBAL: 0}[kind],
            sees_spans=(kind == WINDOWED or all_see_spans) and bool(both_ways),
            source=sources[kind] if is_shared else None,
            keys_are_values=kind == GLOBAL and bool(text.get("attention_k_eq_v")),
            value_norm=body.plain_norm(heads.dim, base.eps),
        )
        config = replace(
            base,
            heads=heads,
            rotary=tables.setdefault(
                (kind, heads.dim), layer_rotary(text["rope_parameters"][kind], heads.dim)
            ),
            attention=attention,
            query_gain=math.sqrt(heads.dim),  # its attention is unscaled
            inner_width=base.inner_width * (2 if is_shared and text.get("use_double_wide_mlp") else 1),
        )
        configs.append(config)

    experts, input_width = None, text["hidden_size_per_layer_input"]
    if text.get("enable_moe_block"):
        experts = ExpertSizes(text["num_experts"], text["top_k_experts"], text["moe_intermediate_size"])
    layers = [partial(_layer, config, experts, input_width) for config in configs]
    return Decoder(
        configs[0], body, head, layers, partial(_LayerEmbeddings, base, text) if input_width else None
    )
