"""A tower in an mmproj file: its fields and tensors under the original's names."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import PIXELS, GgufConfig, fields_under, refuse_unread
from foveal.loader.gguf.decoder import renamed
from foveal.loader.gguf.parts import Part
from foveal.loader.tensors import StoredTensor

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_SIZES = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "patch_size": "patch_size",
}
# Every tower reads these, or the tensors' shapes or the original's settings stand for them.
_USUAL = (
    *(*_SIZES, "image_mean", "image_std", "projector_type", "projection_dim"),
    *("image_size", "feed_forward_length", "attention.layer_norm_epsilon", "attention.head_count_kv"),
)
_AUDIO = ("a.", "mm.a.")
PATCH_KERNEL = "v.patch_embd.weight"
QKV_NAMES = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
SIGLIP_BLOCK = QKV_NAMES | {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_out": "self_attn.out_proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def siglip_names(tower: str) -> dict[str, str]:
    """Of the modules outside its blocks."""
    return {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }


class GgufTower:
    """A family gives the names, and overrides what else differs."""

    projector: str  # the file's `projector_type`
    blocks: str  # the original's name for the list of blocks
    block_names: Mapping[str, str]
    outer_names: Mapping[str, str]
    config_names: Mapping[str, str] = {}  # the original's names for the sizes, where they are not the usual
    known_fields: Collection[str] | None = None
    """Those under `clip.vision` that it reads beside the usual. If they are listed, any other is refused."""

    def suits(self, decoder: "Header") -> bool:
        """Whether a decoder of this architecture was made for a tower, whatever lies beside it."""
        return True

    def read_config(self, fields: Json, decoder: "Header", config: GgufConfig) -> None:
        """`fields` are those under `clip.vision`."""
        config.vision = {name: fields[key] for key, name in _SIZES.items()}
        config.pixels = {key: fields[key] for key in ("image_mean", "image_std")}
        self.read_settings(fields, decoder, config)

    def read_settings(self, fields: Json, decoder: "Header", config: GgufConfig) -> None:
        """Most files leave the rest to the original's small files."""
        config.missing["the sizes that images take"] = PIXELS
        config.missing["some of its tower's settings"] = "config.json"

    def check_fields(self, header: "Header") -> None:
        if self.known_fields is not None:
            known = dict.fromkeys((*_USUAL, *self.known_fields), ())
            refuse_unread(header.name, "clip.vision.", fields_under(header.fields, "clip.vision."), known)

    def disagreement(self, config: GgufConfig, original: Json) -> str | None:
        """A size in the original's `vision_config` that shows it to be another model."""
        for name in _SIZES.values():
            theirs = original.get(self.config_names.get(name, name)) or original.get(name)
            if theirs not in (None, config.vision[name]):
                return f"vision_config.{name} is {theirs}, not {config.vision[name]}"
        return None

    def completed(self, settings: Json, config: GgufConfig) -> Json:
        """Has the last word on config.json."""
        return settings

    def tensors(self, header: "Header", vision: Json) -> dict[str, StoredTensor]:
        """`vision` has the tower's settings."""
        parts = {name: Part.of(info) for name, info in header.tensors.items() if not name.startswith(_AUDIO)}
        parts = _with_mlps_named_rightly(parts, header.fields["clip.vision.embedding_length"])
        tensors = {}
        for name, tensor in self.restored(parts, vision).items():
            if match := re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name):
                tensors[f"{self.blocks}.{match[1]}.{renamed(match[2], self.block_names)}"] = tensor
            else:
                tensors[renamed(name, self.outer_names)] = tensor
        return tensors

    def restored(self, parts: dict[str, Part], vision: Json) -> Mapping[str, StoredTensor]:
        """Undoes what the converter did to the tensors, which still have the file's names."""
        return parts


def _with_mlps_named_rightly(parts: dict[str, Part], width: int) -> dict[str, Part]:
    """Files from before May 2025 call an MLP's first layer "down" and its last "up"."""
    first = parts.get("v.blk.0.ffn_up.weight")
    if first is None or first.shape[1] == width:
        return parts
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda match: other[match[0]], name): p for name, p in parts.items()}
