"""A tower with 2-D rotary positions and a gated merger, and a decoder with norms after its branches too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.core.units import Unit
from foveal.layers.activations import activation_named
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.layer import Attention, Layer, with_output_norm
from foveal.layers.mlp import Mlp
from foveal.layers.rotary import axial_rotary, rope_settings, sectioned_axes, text_rotary
from foveal.layers.vision import CLIP_SCALE, PixelScale, VisionBlock, patch_places
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.lora.sites import Cut
from foveal.models.family import Model
from foveal.models.glm_ocr.processor import tower_settings
from foveal.models.qwen_vl.config import PAIR
from foveal.ops.backend import Activation, AttentionKind, Backend, Norm

_TEXT_DEFAULTS = {
    "vocab_size": 59392,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}


def _gated_mlp(
    weights: Weights, norm: Norm | None, width: int, inner: int, activation: Activation, *, bias: bool
) -> Mlp:
    gate, up = (weights.linear(f"{name}_proj", inner, width, bias=bias) for name in ("gate", "up"))
    return Mlp(norm, gate, activation, weights.linear("down_proj", width, inner, bias=bias), up)


def _block(vision: Json, weights: Weights) -> VisionBlock:
    width, heads, eps, bias = (
        vision[n] for n in ("hidden_size", "num_heads", "rms_norm_eps", "attention_bias")
    )
    query_norm, key_norm = (weights.rms_norm(f"attn.{name}_norm", width // heads, eps) for name in "qk")
    mlp_norm, activation = weights.rms_norm("norm2", width, eps), activation_named(vision["hidden_act"])
    return VisionBlock(
        norm=weights.rms_norm("norm1", width, eps),
        qkv=weights.linear("attn.qkv", 3 * width, width, bias=bias),
        heads=heads,
        output=weights.linear("attn.proj", width, width, bias=bias),
        mlp=_gated_mlp(weights["mlp"], mlp_norm, width, vision["intermediate_size"], activation, bias=bias),
        qk_norms=(query_norm, key_norm),
    )


class _Encoder:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, output_width: int) -> None:
        vision, self._ops = tower_settings(checkpoint.config), weights.backend
        width, size, merge = vision["hidden_size"], vision["patch_size"], vision["spatial_merge_size"]
        self._patch_size, self._merge = size, merge
        self._scale = PixelScale.parse(checkpoint.processor_settings(), *CLIP_SCALE)
        self._patch = weights.linear("patch_embed.proj", width, (3, PAIR, size, size), bias=True)
        self._rotary = axial_rotary(width // vision["num_heads"], float(rope_settings(vision)["rope_theta"]))
        self._blocks = [_block(vision, weights[f"blocks.{i}"].of_block()) for i in range(vision["depth"])]
        self._norm = weights.rms_norm("post_layernorm", width, vision["rms_norm_eps"])
        self._downsample = weights.linear("downsample", output_width, (width, merge, merge), bias=True)
        merger, activation = weights["merger"], activation_named(vision["hidden_act"])
        self._projection = merger.linear("proj", output_width, output_width, bias=False)
        self._merger_norm = merger.layer_norm("post_projection_norm", output_width, 1e-5)
        self._merger = _gated_mlp(merger, None, output_width, 3 * output_width, activation, bias=False)

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        ops, size, merge = self._ops, self._patch_size, self._merge
        patches = torch.cat([self._scale.patches(ops, unit, size, merge) for unit in units])
        x = ops.linear(patches.view(-1, 3, 1, size * size).expand(-1, -1, PAIR, -1).flatten(1), self._patch)
        grids = [[side // (size * merge) for side in unit.pixels.shape[1:3]] for unit in units]
        places = torch.cat([patch_places(rows, columns, merge) for rows, columns in grids], dim=1)
        rotation = ops.rotation(places, self._rotary)
        for block in self._blocks:
            x = block(ops, x, [unit.rows * merge**2 for unit in units], rotation)
        x = ops.norm(x, self._norm).view(-1, merge**2, x.shape[1]).mT.flatten(1)  # as a convolution reads it
        x = ops.linear(ops.linear(x, self._downsample), self._projection)
        return self._merger(ops, ops.rowwise(x, norm=self._merger_norm, activation="gelu"))


class _FusedMlp:
    """Its gate and up projections are one tensor, and so one layer for an adapter."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        width, inner, self._shard = config.width, config.inner_width, weights.shard
        own, self._activation = weights.shard.part(inner), config.activation
        both = torch.arange(2 * inner).view(2, inner)[:, own].flatten()
        self._norm = weights.rms_norm("post_attention_layernorm", width, config.eps)
        self._first = weights.cut({"mlp.gate_up_proj": 2 * inner}, width, Cut([both]), bias=False)
        self._last = weights.of_sensitive().cut(
            {"mlp.down_proj": width}, inner, Cut([slice(None)], own), bias=False
        )
        self._output_norm = weights.rms_norm("post_mlp_layernorm", width, config.eps)

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> Tensor:
        inner = ops.gate(ops.linear(x, self._first, norm=self._norm), self._activation)
        y = self._shard.summed(ops.linear(inner, self._last))
        return ops.rowwise(y, norm=self._output_norm, residual=residual)


def _layer(config: DecoderConfig, weights: Weights) -> Layer:
    attention = Attention(config, weights)
    mixer = with_output_norm(
        attention, weights.rms_norm("post_self_attn_layernorm", config.width, config.eps)
    )
    return Layer(mixer, _FusedMlp(config, weights), attention.cache_spec)


def load_decoder(text: Json, body: Weights, head: Weights, *, qkv_bias: bool = False) -> Decoder:
    """GLM-4V's has biases, and may turn only a part of each head."""
    rope = dict(rope_settings(text))
    share = rope.pop("partial_rotary_factor", None) or text.get("partial_rotary_factor") or 1
    text = {**text, "rope_parameters": rope, "rope_scaling": None, "partial_rotary_factor": 1}
    config = DecoderConfig.parse(text)
    turned = int(config.heads.dim * share)
    axes = sectioned_axes(turned // 2, rope.get("mrope_section", (8, 12, 12)))
    config = replace(
        config,
        rotary=replace(text_rotary(text, turned), axes=axes),
        attention=AttentionKind(adjacent_pairs=True, unrotated=config.heads.dim - turned),
        qkv_bias=qkv_bias or config.qkv_bias,
        output_bias=config.output_bias and not qkv_bias,
    )
    for index in range(text.get("num_nextn_predict_layers") or 0):  # a draft head, numbered as a layer
        body[f"layers.{config.depth + index}"].leave_out()
    return Decoder(config, body, head, [partial(_layer, config)] * config.depth)


def load(checkpoint: Checkpoint, weights: Weights) -> Model:
    text = {**_TEXT_DEFAULTS, **text_settings(checkpoint.config)}
    decoder = load_decoder(text, weights["model.language_model"], weights["lm_head"])
    return Model(decoder, _Encoder(checkpoint, weights["model.visual"], decoder.config.width))
