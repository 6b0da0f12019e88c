"""MiniCPM-V 4.6 in GGUF files."""

from typing import TYPE_CHECKING

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.tower import SIGLIP_BLOCK, GgufTower, siglip_names
from foveal.models.qwen3_5.gguf import HybridDecoder

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_WINDOW = SIGLIP_BLOCK | {"ds_ln": "pre_norm", "ds_ffn_up": "linear_1", "ds_ffn_down": "linear_2"}
_MERGER = {"input_norm": "pre_norm", "up": "linear_1", "down": "linear_2"}
_OUTER = {
    **siglip_names("model.vision_tower"),
    **{f"v.vit_merger.{name}": f"model.vision_tower.vit_merger.{own}" for name, own in _WINDOW.items()},
    **{f"mm.{name}": f"model.merger.mlp.0.{own}" for name, own in _MERGER.items()},
}


class _Tower(GgufTower):
    projector = "minicpmv4_6"
    blocks = "model.vision_tower.encoder.layers"
    block_names = SIGLIP_BLOCK
    outer_names = _OUTER
    known_fields = ("wa_layer_indexes", "projector.scale_factor", "max_slice_nums")

    def read_settings(self, fields: Json, decoder: "Header", config: GgufConfig) -> None:
        super().read_settings(fields, decoder, config)
        (config.outer["insert_layer_id"],) = fields["wa_layer_indexes"]
        config.pixels["downsample_mode"] = f"{fields['projector.scale_factor'] ** 2}x"
        if "max_slice_nums" in fields:
            config.pixels["max_slice_nums"] = fields["max_slice_nums"]


GGUF = GgufLayout(["qwen35"], HybridDecoder(), _Tower(), "model.language_model.")
