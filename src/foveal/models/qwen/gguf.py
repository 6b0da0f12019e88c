"""Qwen's decoders in GGUF files."""

from typing import TYPE_CHECKING, Any

from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.decoder import GgufDecoder

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header


class QwenDecoder(GgufDecoder):
    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        if (
            header.architecture == "qwen3vl"
        ):  # its embedder and reranker are known by this, even as text models
            config.outer["model_type"] = "qwen3_vl"
