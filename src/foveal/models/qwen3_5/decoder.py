"""Gated delta nets, with gated attention in every few layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.errors import CheckpointError, ConfigError
from foveal.layers.decoder import DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.experts import ExpertSizes, SparseMlp
from foveal.layers.layer import Attention, GatedMlp, Layer
from foveal.layers.rotary import interleaved_axes, rope_settings, text_rotary
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.lora.sites import Cut
from foveal.ops.backend import AttentionKind, Backend, Batch, DeltaRule, DeltaShape, Packed

DRAFT_HEAD = "mtp"
_DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_EXPERT_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SHAPE_FIELDS = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class GatedDeltaNet:
    """Tensor ranks divide its heads."""

    def __init__(self, config: DecoderConfig, whole: DeltaShape, weights: Weights) -> None:
        self._shard = shard = weights.shard
        key_heads, value_heads, key_dim, value_dim, taps = whole
        if key_heads % shard.tensor_size:
            raise ConfigError(
                f"tensor_parallel_size={shard.tensor_size} does not divide the model's "
                f"{key_heads} recurrent key heads."
            )
        self.cache_spec = whole._replace(
            key_heads=key_heads // shard.tensor_size, value_heads=value_heads // shard.tensor_size
        )
        keys, values, heads = (
            shard.part(key_heads, key_dim),
            shard.part(value_heads, value_dim),
            shard.part(value_heads),
        )
        numbers, key_width = torch.arange(whole.channels), key_heads * key_dim
        channels = torch.cat([numbers[keys], numbers[key_width:][keys], numbers[2 * key_width :][values]])

        width, value_width, scope = config.width, value_heads * value_dim, weights["linear_attn"]
        self._norm = weights.rms_norm("input_layernorm", width, config.eps, config.norm_offset)
        inputs = {"in_proj_qkv": whole.channels, "in_proj_z": value_width}
        self._input = scope.cut(inputs, width, Cut([channels, values]), bias=False)
        # Quantised checkpoints leave these small ones in floats too.
        steps = dict.fromkeys(("in_proj_b", "in_proj_a"), value_heads)
        self._steps = scope.unquantized().cut(steps, width, Cut([heads, heads]), bias=False)
        self._rule = DeltaRule(
            self.cache_spec,
            filter=scope.float32("conv1d.weight", whole.channels, 1, taps)[channels, 0].T.contiguous(),
            rates=scope.float32("A_log", value_heads).exp()[heads],
            step_biases=scope.float32("dt_bias", value_heads)[heads],
            norm=scope.rms_norm("norm", value_dim, config.eps),
        )
        self._output = scope.cut({"out_proj": width}, value_width, Cut([slice(None)], values), bias=False)

    def __call__(
        self, ops: Backend, x: Tensor, batch: Batch, cache: Packed, residual: Tensor | None
    ) -> Tensor:
        inputs, steps = (ops.linear(x, layer, norm=self._norm) for layer in (self._input, self._steps))
        read = ops.gated_delta(inputs, steps, cache, self._rule, batch)
        return self._shard.summed(ops.linear(read, self._output, residual=self._shard.once(residual)))


def _layer(
    config: DecoderConfig, shape: DeltaShape | None, experts: ExpertSizes | None, weights: Weights
) -> Layer:
    mixer = GatedDeltaNet(config, shape, weights) if shape else Attention(config, weights)
    feed_forward = SparseMlp(config, experts, weights) if experts else GatedMlp(config, weights)
    return Layer(mixer, feed_forward, mixer.cache_spec)


def hybrid_decoder(
    config: Json, *, has_experts: bool = False, has_axes: bool = True
) -> tuple[DecoderConfig, list[Callable[[Weights], Layer]]]:
    """Without `has_axes`, positions only count tokens."""
    text = {**_DEFAULTS, **(_EXPERT_DEFAULTS if has_experts else {}), **text_settings(config)}
    for name in ("hidden_act", "output_gate_type"):
        if (text.get(name) or "silu") not in ("silu", "swish"):
            raise CheckpointError(f"{name}={text[name]!r} is not supported (only silu).")
    if not text.get("attn_output_gate", True):
        raise CheckpointError("attn_output_gate=false is not supported.")
    shape = DeltaShape(*(text[f"linear_{name}"] for name in _SHAPE_FIELDS))
    if shape.value_heads % shape.key_heads:
        raise CheckpointError("linear_num_key_heads must divide linear_num_value_heads.")

    rope = rope_settings(text)
    turned = int(text["head_dim"] * rope.get("partial_rotary_factor", text["partial_rotary_factor"]))
    text |= {"rope_parameters": {**rope, "partial_rotary_factor": 1}, "rope_scaling": None}
    rotary = text_rotary(text, turned)
    if has_axes:
        rotary = replace(rotary, axes=interleaved_axes(turned // 2, rope.get("mrope_section", (11, 11, 10))))
    kind = AttentionKind(gated=True, unrotated=text["head_dim"] - turned)
    decoder = replace(DecoderConfig.parse(text), rotary=rotary, attention=kind, qk_norm=True, norm_offset=1.0)

    experts = None
    if has_experts:
        names = (
            "num_experts",
            "num_experts_per_tok",
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
        )
        experts = ExpertSizes(*(text[name] for name in names))
    shapes = {"linear_attention": shape, "full_attention": None}
    types = text.get("layer_types") or [
        "linear_attention" if (index + 1) % text["full_attention_interval"] else "full_attention"
        for index in range(decoder.depth)
    ]
    return decoder, [partial(_layer, decoder, shapes[name], experts) for name in types]
