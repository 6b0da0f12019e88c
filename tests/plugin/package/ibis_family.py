"""A family for tests only, which brings a tower, GGUF names, syntaxes, a document format and a reranker."""

import json
import re
from dataclasses import replace
from typing import ClassVar

import torch

from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.mlp import Mlp
from foveal.layers.vision import PixelScale, VisionBlock
from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.parts import transposed_order
from foveal.loader.gguf.tower import GgufTower
from foveal.media.resize import resize
from foveal.models.family import Family, Model
from foveal.parsers.markup import Markdown
from foveal.parsers.thoughts import ThoughtSyntax
from foveal.parsers.tool_calls import ToolSyntax
from foveal.prompt.inputs import Chat
from foveal.prompt.processor import MediaPlan, Processor, Slot
from foveal.prompt.retrieval import Retrieval
from foveal.structured_outputs.compiler import json_rule

PATCH = 4


class IbisProcessor(Processor):
    """An image is one square unit of `side` patches a side, and each patch is a token."""

    markers: ClassVar = {"image": ["<image>"]}
    options = costly_options = frozenset({"side"})

    def plan_image(self, image, options, ordinal):
        side = options.get("side", 2)
        size = (side * PATCH, side * PATCH)

        def cut():
            yield resize(image.decode(), size, "bilinear")[None]

        return MediaPlan([Slot("<image>", (side, side), cost=side * side)], size, cut, recipe=size)


class Tower:
    def __init__(self, checkpoint, weights, output_width):
        self.ops, self.scale = weights.backend, PixelScale.parse(checkpoint.processor_settings())
        vision = checkpoint.config["vision_config"]
        width, block = vision["hidden_size"], weights["blocks.0"].of_block()
        self.patches = weights.linear("patches", width, 3 * PATCH * PATCH, bias=False)
        self.block = VisionBlock(
            norm=block.rms_norm("norm1", width, 1e-6),
            qkv=block.linear("qkv", 3 * width, width, bias=False),
            heads=vision["num_attention_heads"],
            output=block.linear("out", width, width, bias=False),
            mlp=Mlp(
                norm=block.rms_norm("norm2", width, 1e-6),
                first=block.linear("up", width, width, bias=False),
                activation="gelu",
                last=block.linear("down", width, width, bias=False),
            ),
        )
        self.connector = weights.linear("connector", output_width, width, bias=False)

    def __call__(self, units):
        x = torch.cat([self.scale.patches(self.ops, unit, PATCH) for unit in units])
        x = self.block(self.ops, self.ops.linear(x, self.patches), [unit.rows for unit in units])
        return self.ops.linear(x, self.connector)


def load(checkpoint, weights):
    config = DecoderConfig.parse(checkpoint.config["text_config"])
    decoder = Decoder(config, weights["model"], weights["lm_head"])
    return Model(decoder, Tower(checkpoint, weights["tower"], config.width))


class DecoderInGguf(GgufDecoder):
    def restored(self, name, part, text):
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return part
        size = text["head_dim"]
        return replace(part, row_order=transposed_order(part.shape[0] // size, size // 2, 2))


class TowerInGguf(GgufTower):
    projector = "ibis"
    blocks = "tower.blocks"
    block_names: ClassVar = {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "qkv",
        "attn_out": "out",
        "ffn_up": "up",
        "ffn_down": "down",
    }
    outer_names: ClassVar = {"v.patch_embd": "tower.patches", "mm.0": "tower.connector"}

    def read_settings(self, fields, decoder, config):
        config.outer["vision_config"] = config.vision


class IbisCalls(ToolSyntax):
    """As in <call>name {"a": 1}</call>."""

    names = ("ibis",)
    open, close = "<call>", "</call>"
    through_close = re.compile(r"(.*?)</call>", re.DOTALL)

    def read(self, spelt, schemas):
        name, _, arguments = spelt.partition(" ")
        return name, json.loads(arguments)

    def framing(self, name):
        return f"{name} ", ""

    def argument_rules(self, name, schema, *, strict):
        return [json_rule(name, schema, strict=strict)]


class IbisRetrieval(Retrieval):
    verdict_tokens = ("y", "n")

    def to_embed(self, prompt, options):
        return f"Sum up: {prompt}", options

    def to_score(self, pair):
        return Chat([{"role": "user", "content": ["Does ", *pair.document, " answer ", *pair.query]}])


IBIS = Family(
    IbisProcessor,
    load,
    thoughts=ThoughtSyntax(["ibis"], open="<hm>", close="</hm>", turn="<|im_start|>"),
    tool_calls=IbisCalls,
    gguf=GgufLayout(["ibis"], DecoderInGguf(), TowerInGguf()),
    document_format=Markdown(prompt="Read it out."),
    retrieval=IbisRetrieval,
)
