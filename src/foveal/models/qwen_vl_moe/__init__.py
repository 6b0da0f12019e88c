"""Qwen3-VL with experts, and Qwen3 with experts, which is its decoder."""

from collections.abc import Callable
from functools import partial

from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.decoder_config import text_settings
from foveal.layers.experts import ExpertSizes, SparseMlp
from foveal.layers.layer import Attention, Layer, llama_layer
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint, Json
from foveal.loader.gguf.layout import GgufLayout
from foveal.models.family import Family, Model
from foveal.models.qwen import RENAMES
from foveal.models.qwen.config import qwen3_config
from foveal.models.qwen.gguf import QwenDecoder
from foveal.models.qwen_vl.config import TowerConfig, decoder_config
from foveal.models.qwen_vl.gguf import QWEN3_TOWER
from foveal.models.qwen_vl.model import assemble
from foveal.models.qwen_vl.processor import Qwen3VlProcessor
from foveal.prompt.processor import Processor

_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": None,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "decoder_sparse_step": 1,
}
_TEXT_DEFAULTS = {
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def _sparse_layer(config: DecoderConfig, sizes: ExpertSizes, weights: Weights) -> Layer:
    attention = Attention(config, weights)
    return Layer(attention, SparseMlp(config, sizes, weights), attention.cache_spec)


def sparse_layers(config: DecoderConfig, text: Json) -> list[Callable[[Weights], Layer]]:
    count = text.get("num_local_experts") or text["num_experts"]
    sizes = ExpertSizes(count, text["num_experts_per_tok"], text["moe_intermediate_size"])
    step, dense = text["decoder_sparse_step"], text.get("mlp_only_layers") or ()
    return [
        partial(llama_layer, config)
        if index in dense or (index + 1) % step
        else partial(_sparse_layer, config, sizes)
        for index in range(config.depth)
    ]


def _load(checkpoint: Checkpoint, weights: Weights) -> Model:
    text = {**_DEFAULTS, **text_settings(checkpoint.config)}
    config = decoder_config("3", text)
    return assemble(
        TowerConfig.parse("3", checkpoint.config), config, sparse_layers(config, text), checkpoint, weights
    )


def _load_text(checkpoint: Checkpoint, weights: Weights) -> Model:
    text = {**_DEFAULTS, **_TEXT_DEFAULTS, **text_settings(checkpoint.config)}
    if not text.get("norm_topk_prob"):
        raise CheckpointError("norm_topk_prob=false is not supported.")
    weights.leave_out("visual")
    window = text.get("sliding_window", 4096) if text.get("use_sliding_window") else None
    config = qwen3_config(text).through_window(window)
    return Model(Decoder(config, weights["model"], weights["lm_head"], sparse_layers(config, text)))


FAMILIES = {
    "Qwen3VLMoeForConditionalGeneration": Family(
        Qwen3VlProcessor,
        _load,
        RENAMES,
        has_cuda_kernels=False,
        gguf=GgufLayout(["qwen3vlmoe"], QwenDecoder(), QWEN3_TOWER),
    ),
    "Qwen3MoeForCausalLM": Family(
        Processor,
        _load_text,
        RENAMES,
        has_cuda_kernels=False,
        gguf=GgufLayout(["qwen3moe", "qwen3vlmoe"], QwenDecoder()),
    ),
}
