"""GLM-OCR in GGUF files."""

import re
from collections.abc import Mapping
from dataclasses import replace

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.parts import Part, transposed_order
from foveal.loader.gguf.tower import GgufTower
from foveal.loader.tensors import StoredTensor
from foveal.models.qwen_vl.gguf import BLOCK_NAMES, SIZE_NAMES, rejoined

_MLP = ("gate", "up", "down")
_LAYER = {
    **GgufDecoder.layer_names,
    "ffn_up": "mlp.gate_up_proj",
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}
_BLOCK = {
    **BLOCK_NAMES,
    **{f"attn_{name}_norm": f"attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
}
_OUTER = {
    "v.patch_embd": "patch_embed.proj",
    "v.post_ln": "post_layernorm",
    "mm.patch_merger": "downsample",
    "mm.model.fc": "merger.proj",
    "mm.post_norm": "merger.post_projection_norm",
    **{f"mm.{name}": f"merger.{name}_proj" for name in _MLP},
}
_TOWER = {name: f"model.visual.{own}" for name, own in _OUTER.items()}


class _Decoder(GgufDecoder):
    layer_names = _LAYER

    def restored(self, name: str, part: Part, text: Json) -> Part:
        """The file has each head's rows in two halves, and the original in the pairs that turn together."""
        if not re.search(r"\.[qk]_proj\.", name):
            return part
        dim = text["head_dim"]
        return replace(part, row_order=transposed_order(part.shape[0] // dim, 2, dim // 2))


class _Tower(GgufTower):
    projector = "glm4v"
    blocks = "model.visual.blocks"
    block_names = _BLOCK
    outer_names = _TOWER
    config_names = SIZE_NAMES
    known_fields = ()

    def restored(self, parts: dict[str, Part], vision: Json) -> Mapping[str, StoredTensor]:
        return rejoined(parts)


GGUF = GgufLayout(["glm4"], _Decoder(), _Tower(), "model.language_model.")
