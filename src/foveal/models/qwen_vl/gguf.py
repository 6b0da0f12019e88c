"""Qwen's towers in GGUF files."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.decoder import renamed
from foveal.loader.gguf.parts import Joined, Part
from foveal.loader.gguf.tower import PATCH_KERNEL, QKV_NAMES, GgufTower
from foveal.loader.tensors import StoredTensor

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

BLOCK_NAMES = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_OUTER = {"v.patch_embd": "visual.patch_embed.proj", "v.position_embd": "visual.pos_embed"}
SIZE_NAMES = {"hidden_size": "embed_dim", "num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
_AS_STATED = ("spatial_merge_size", "window_size")
_LIMITS = {"image_min_pixels": "min_pixels", "image_max_pixels": "max_pixels"}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


class _Tower(GgufTower):
    blocks = "visual.blocks"
    config_names = SIZE_NAMES
    known_fields = (*_AS_STATED, *_LIMITS, "n_wa_pattern", "is_deepstack_layers")

    def __init__(self, projector: str, mlp: Mapping[str, str], merger: tuple[str, str, str]) -> None:
        self.projector = projector
        self.block_names = BLOCK_NAMES | {f"ffn_{name}": f"mlp.{own}" for name, own in mlp.items()}
        of_merger = zip(("v.post_ln", "mm.0", "mm.2"), merger, strict=True)
        self.outer_names = _OUTER | {name: f"visual.merger.{own}" for name, own in of_merger}

    def read_settings(self, fields: Json, decoder: "Header", config: GgufConfig) -> None:
        super().read_settings(fields, decoder, config)
        config.pixels |= {name: fields[key] for key, name in _LIMITS.items() if key in fields}
        vision = config.outer["vision_config"] = {key: fields[key] for key in _AS_STATED if key in fields}
        if step := fields.get("n_wa_pattern"):
            vision["fullatt_block_indexes"] = [*range(step - 1, fields["block_count"], step)]
        if (taps := fields.get("is_deepstack_layers")) is not None:
            vision["deepstack_visual_indexes"] = [index for index, is_tapped in enumerate(taps) if is_tapped]

    def restored(self, parts: dict[str, Part], vision: Json) -> Mapping[str, StoredTensor]:
        if self.projector != "qwen3vl_merger":  # the first converter wrote a placeholder
            parts.pop("v.position_embd.weight", None)
        mergers = {
            f"v.deepstack.{block}.{name}": f"visual.deepstack_merger_list.{index}.{own}"
            for index, block in enumerate(vision.get("deepstack_visual_indexes") or ())
            for name, own in _DEEPSTACK.items()
        }
        return {renamed(name, mergers): tensor for name, tensor in rejoined(parts).items()}


def rejoined(parts: dict[str, Part]) -> dict[str, StoredTensor]:
    """A file has a patch's kernel frame by frame, and may have queries, keys and values apart."""
    frames = [parts.pop(PATCH_KERNEL), parts.pop(f"{PATCH_KERNEL}.1")]
    joined = {PATCH_KERNEL: Joined(frames, new_axis=2)}
    for name in [name for name in parts if ".attn_q." in name]:
        three = [parts.pop(name.replace("attn_q", each)) for each in QKV_NAMES]
        joined[name.replace("attn_q", "attn_qkv")] = Joined(three)
    return {**parts, **joined}


_GATED = {name: f"{name}_proj" for name in ("gate", "up", "down")}
QWEN2_TOWER = _Tower("qwen2vl_merger", {"up": "fc1", "down": "fc2"}, ("ln_q", "mlp.0", "mlp.2"))
QWEN25_TOWER = _Tower("qwen2.5vl_merger", _GATED, ("ln_q", "mlp.0", "mlp.2"))
QWEN3_TOWER = _Tower(
    "qwen3vl_merger", {"up": "linear_fc1", "down": "linear_fc2"}, ("norm", "linear_fc1", "linear_fc2")
)
