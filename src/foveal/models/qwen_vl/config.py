"""The sizes of the three generations' towers and decoders, with the defaults of the fields left out."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from foveal.errors import CheckpointError
from foveal.layers.activations import activation_named
from foveal.layers.decoder import DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.rotary import interleaved_axes, rope_settings, sectioned_axes
from foveal.loader.checkpoint import Json
from foveal.models.qwen.config import qwen2_config, qwen3_config
from foveal.ops.backend import Activation

Generation: TypeAlias = Literal["2", "2.5", "3"]
PAIR = 2  # the frames in a patch

_TOWER_DEFAULTS: dict[Generation, Json] = {
    "2": {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 3584, "hidden_act": "quick_gelu"},
    "2.5": {
        "depth": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
        "tokens_per_second": 4,
    },
    "3": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
    },
}
_QWEN2_TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_QWEN3_TEXT_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


@dataclass(frozen=True)
class TowerConfig:
    generation: Generation
    width: int
    inner_width: int
    output_width: int
    depth: int
    heads: int
    patch_size: int
    merge: int  # a token is this many patches a side
    activation: Activation
    theta: float
    window: int = 0  # in tokens a side
    windowed_blocks: frozenset[int] = frozenset()  # the others attend to the whole unit
    positions_per_second: float = 0
    table_side: int = 0  # of the learned positions, in patches
    deepstack_blocks: tuple[int, ...] = ()

    @classmethod
    def parse(cls, generation: Generation, config: Json) -> Self:
        vision: dict[str, Any] = {**_TOWER_DEFAULTS[generation], **(config.get("vision_config") or {})}
        for name, only in (("temporal_patch_size", PAIR), ("in_channels", 3), ("in_chans", 3)):
            if vision.get(name, only) != only:
                raise CheckpointError(f"vision_config.{name}={vision[name]} is not supported (only {only}).")
        if generation == "2":
            width, output_width = vision["embed_dim"], vision["hidden_size"]
            inner_width = int(width * vision["mlp_ratio"])
        else:
            width, output_width = vision["hidden_size"], vision.get("out_hidden_size", 3584)
            inner_width = vision["intermediate_size"]
        tower = cls(
            generation,
            width,
            inner_width,
            output_width,
            depth=vision["depth"],
            heads=vision.get("num_heads", 16),
            patch_size=vision.get("patch_size", 14),
            merge=vision.get("spatial_merge_size", 2),
            activation=activation_named(vision["hidden_act"]),
            theta=float(rope_settings(vision)["rope_theta"]),
        )
        if generation == "2.5":
            return replace(
                tower,
                window=vision["window_size"] // tower.token_side,
                windowed_blocks=frozenset(range(tower.depth)) - set(vision["fullatt_block_indexes"]),
                positions_per_second=vision["tokens_per_second"],
            )
        if generation == "3":
            return replace(
                tower,
                table_side=math.isqrt(vision["num_position_embeddings"]),
                deepstack_blocks=tuple(vision["deepstack_visual_indexes"]),
            )
        return tower

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge

    def operations(self, patches: int) -> int:
        """Roughly, the multiplications and additions that one unit takes."""
        weights = self.width * (4 * self.width + (3 if self.generation == "2.5" else 2) * self.inner_width)
        windowed = len(self.windowed_blocks)
        keys = windowed * min(patches, (self.window * self.merge) ** 2) + (self.depth - windowed) * patches
        return patches * (2 * weights * self.depth + 4 * self.width * keys)


def decoder_config(generation: Generation, config: Json) -> DecoderConfig:
    """Its rotary table deals the frequencies out to time, row and column."""
    text = text_settings(config)
    if generation == "3":
        decoder = qwen3_config({**_QWEN3_TEXT_DEFAULTS, **text})
        sections = rope_settings(text).get("mrope_section", (24, 20, 20))
        axes = interleaved_axes(decoder.heads.dim // 2, sections)
    else:
        decoder = qwen2_config({**_QWEN2_TEXT_DEFAULTS, **text})
        axes = sectioned_axes(decoder.heads.dim // 2, rope_settings(text).get("mrope_section", (16, 24, 24)))
    return replace(decoder, rotary=replace(decoder.rotary, axes=axes))
