"""Qwen3-VL with experts."""

from functools import partial

from foveal.checkpoint import Checkpoint
from foveal.layers.decoder import DecoderConfig, text_settings
from foveal.layers.experts import ExpertSizes, SparseMlp
from foveal.layers.layer import Attention, Layer, llama_layer
from foveal.layers.weights import Weights
from foveal.models.family import Family, Model
from foveal.models.qwen_vl import RENAMES
from foveal.models.qwen_vl.config import TowerConfig, decoder_config
from foveal.models.qwen_vl.model import assemble
from foveal.models.qwen_vl.processor import Qwen3VlProcessor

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


def _sparse_layer(config: DecoderConfig, sizes: ExpertSizes, weights: Weights) -> Layer:
    attention = Attention(config, weights)
    return Layer(attention, SparseMlp(config, sizes, weights), attention.cache_spec)


def _load(checkpoint: Checkpoint, weights: Weights) -> Model:
    text = {**_DEFAULTS, **text_settings(checkpoint.config)}
    config = decoder_config("3", text)
    count = text.get("num_local_experts") or text["num_experts"]
    sizes = ExpertSizes(count, text["num_experts_per_tok"], text["moe_intermediate_size"])
    step, dense = text["decoder_sparse_step"], text.get("mlp_only_layers") or ()
    layers = [
        partial(llama_layer, config)
        if index in dense or (index + 1) % step
        else partial(_sparse_layer, config, sizes)
        for index in range(config.depth)
    ]
    return assemble(TowerConfig.parse("3", checkpoint.config), config, layers, checkpoint, weights)


FAMILIES = {
    "Qwen3VLMoeForConditionalGeneration": Family(Qwen3VlProcessor, _load, RENAMES, has_cuda_kernels=False)
}
