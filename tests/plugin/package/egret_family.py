"""A family for tests only, whose layers differ in kind, in their heads and in their rotary tables."""

from dataclasses import replace
from functools import partial

import torch

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.layer import Attention, FullAttentionSpec, GatedMlp, Layer
from foveal.layers.mlp import Mlp
from foveal.models.family import Family, Model
from foveal.ops.backend import Heads, RotaryTable
from foveal.prompt.processor import Processor


class NormedAttention:
    """A mixer of its own, with a norm before its output projection. Every tensor rank holds all of it."""

    def __init__(self, config, weights):
        width, self.heads = config.width, config.heads
        query_width, key_width = self.heads.query * self.heads.dim, self.heads.key_value * self.heads.dim
        self.norm = weights.layer_norm("norm", width, config.eps)
        self.qkv = weights.fused({"q": query_width, "k": key_width, "v": key_width}, width, bias=True)
        self.inner_norm = weights.rms_norm("inner_norm", query_width, config.eps)
        self.output = weights.linear("out", width, query_width, bias=False)

    def __call__(self, ops, x, batch, cache, residual):
        attended = ops.paged_attention(ops.linear(x, self.qkv, norm=self.norm), cache, self.heads, batch)
        return ops.linear(attended, self.output, norm=self.inner_norm, residual=residual)


def llama_layer(config, weights):
    attention = Attention(config, weights)
    return Layer(attention, GatedMlp(config, weights), attention.cache_spec)


def normed_layer(config, weights):
    feed_forward = Mlp(
        norm=weights.rms_norm("ff.norm", config.width, config.eps),
        first=weights.linear("ff.first", config.inner_width, config.width, bias=True),
        activation="gelu",
        last=weights.linear("ff.last", config.width, config.inner_width, bias=True),
    )
    spec = FullAttentionSpec(config.heads, config.rotary)
    return Layer(NormedAttention(config, weights["mixer"]), feed_forward, spec)


def cacheless_layer(config, weights):
    gate, up = (weights.linear(f"mixer.{name}", config.width, config.width, bias=False) for name in "ab")
    norm = weights.rms_norm("mixer.norm", config.width, config.eps)

    def mixer(ops, x, batch, cache, residual):
        return ops.linear(x, gate, norm=norm, activation="silu", up=up, residual=residual)

    return Layer(mixer, GatedMlp(config, weights), None)


KINDS = {"llama": llama_layer, "normed": normed_layer, "cacheless": cacheless_layer}


def layer_config(config, settings):
    if "heads" not in settings:
        return config
    heads = Heads(*settings["heads"])
    frequencies = settings["theta"] ** -(torch.arange(0, heads.dim, 2) / heads.dim)
    return replace(config, heads=heads, rotary=RotaryTable(frequencies, torch.zeros(heads.dim // 2).long()))


def load(checkpoint, weights):
    config = DecoderConfig.parse(checkpoint.config)
    layers = [
        partial(KINDS[each["kind"]], layer_config(config, each)) for each in checkpoint.config["layers"]
    ]
    return Model(Decoder(config, weights["model"], weights["lm_head"], layers))


EGRET = Family(Processor, load)
