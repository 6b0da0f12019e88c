"""Idefics3 and SmolVLM in GGUF files."""

from typing import TYPE_CHECKING, Any

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import PIXELS, GgufConfig
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.tower import SIGLIP_BLOCK, GgufTower, siglip_names
from foveal.models.llama.gguf import LlamaDecoder

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_SIGLIP = {
    "feed_forward_length": "intermediate_size",
    "image_size": "image_size",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
_OUTER = siglip_names("model.vision_model") | {"mm.model.fc": "model.connector.modality_projection.proj"}


class _Tower(GgufTower):
    projector = "idefics3"
    blocks = "model.vision_model.encoder.layers"
    block_names = SIGLIP_BLOCK
    outer_names = _OUTER
    known_fields = ("projector.scale_factor", "preproc_image_size")

    def suits(self, decoder: "Header") -> bool:
        return "<image>" in decoder.fields["tokenizer.ggml.tokens"]

    def read_settings(self, fields: Json, decoder: "Header", config: GgufConfig) -> None:
        config.text["model_type"] = "llama"
        config.vision |= {name: fields[key] for key, name in _SIGLIP.items()}
        config.outer["scale_factor"] = fields["projector.scale_factor"]
        config.pixels["max_image_size"] = {"longest_edge": fields["image_size"]}
        if "preproc_image_size" in fields:
            config.pixels["size"] = {"longest_edge": fields["preproc_image_size"]}
        else:
            config.missing["the size that images take"] = PIXELS
        if "<video>" in decoder.fields.get("tokenizer.chat_template", ""):
            config.wished["its video settings"] = PIXELS

    def completed(self, settings: Json, config: GgufConfig) -> Json:
        own: dict[str, Any] = {"vision_config": {**settings.get("vision_config", {}), **config.vision}}
        if settings.get("model_type") == "smolvlm":  # which takes video too
            own["architectures"] = ["SmolVLMForConditionalGeneration"]
        return {**settings, **own}


GGUF = GgufLayout(["llama"], LlamaDecoder(), _Tower(), "model.text_model.")
