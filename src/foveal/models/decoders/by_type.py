"""The decoder for each `text_config.model_type`, given settings that transformers has filled in."""

from functools import partial
from typing import NamedTuple

from foveal.errors import CheckpointError
from foveal.layers.decoder import Decoder, DecoderConfig
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Json
from foveal.models.decoders import LoadDecoder
from foveal.models.decoders.cohere import cohere2, cohere_compass
from foveal.models.decoders.ernie import ernie, ernie_with_axes
from foveal.models.decoders.exaone import exaone4
from foveal.models.decoders.gemma3 import gemma3
from foveal.models.decoders.granite import MULTIPLIERS, granite, hyperclovax
from foveal.models.decoders.lfm import lfm2, lfm3
from foveal.models.decoders.mistral import ministral3, mistral
from foveal.models.decoders.muse import muse_glimmer
from foveal.models.gemma4 import decoder as gemma4
from foveal.models.glm_ocr import model as glm
from foveal.models.qwen.config import qwen2_config, qwen3_config, windowed_layers
from foveal.models.qwen3_5.decoder import hybrid_decoder
from foveal.models.qwen_vl.config import Generation, decoder_config
from foveal.models.qwen_vl_moe import sparse_layers

_COMMON = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim hidden_act max_position_embeddings rms_norm_eps rope_parameters attention_bias mlp_bias
    tie_word_embeddings bos_token_id eos_token_id pad_token_id use_cache attention_dropout initializer_range
    pretraining_tp
"""
_WINDOWS = "sliding_window layer_types"
_QWEN = f"{_WINDOWS} use_sliding_window max_window_layers"
_GRANITE = " ".join(MULTIPLIERS)
_GEMMA = f"{_WINDOWS} hidden_activation final_logit_softcapping use_bidirectional_attention"
_COHERE = f"{_WINDOWS} layer_norm_eps logit_scale"
_LFM = "layer_types norm_eps conv_bias conv_L_cache"


class DecoderType(NamedTuple):
    load: LoadDecoder
    own_settings: str = ""

    @property
    def settings(self) -> set[str]:
        """Those that it follows or refuses, or that only training reads."""
        return {*_COMMON.split(), *self.own_settings.split()}


def _llama(text: Json, body: Weights, head: Weights) -> Decoder:
    return Decoder(DecoderConfig.parse(text), body, head)


def _qwen(generation: Generation, text: Json, body: Weights, head: Weights) -> Decoder:
    config = qwen3_config(text) if generation == "3" else qwen2_config(text)
    return Decoder(config, body, head, windowed_layers(config, text))


def _qwen_with_axes(generation: Generation, text: Json, body: Weights, head: Weights) -> Decoder:
    config = decoder_config(generation, text)
    return Decoder(config, body, head, windowed_layers(config, text))


def _qwen_with_experts(text: Json, body: Weights, head: Weights) -> Decoder:
    if not text["norm_topk_prob"]:
        raise CheckpointError("norm_topk_prob=false is not supported.")
    config = decoder_config("3", text)
    return Decoder(config, body, head, sparse_layers(config, text))


def _qwen_hybrid(text: Json, body: Weights, head: Weights) -> Decoder:
    config, layers = hybrid_decoder(text)
    return Decoder(config, body, head, layers)


def _gemma4_unified(text: Json, body: Weights, head: Weights) -> Decoder:
    return gemma4.load_decoder({**text, "hidden_size_per_layer_input": 0}, body, head, all_see_spans=True)


DECODERS = {
    "cohere2": DecoderType(cohere2, _COHERE),
    "cohere_compass_text": DecoderType(cohere_compass, _COHERE),
    "ernie4_5": DecoderType(ernie, "use_bias"),
    "exaone4": DecoderType(exaone4, f"{_WINDOWS} sliding_window_pattern"),
    "gemma3_text": DecoderType(gemma3, f"{_GEMMA} query_pre_attn_scalar attn_logit_softcapping"),
    "gemma4_unified_text": DecoderType(
        _gemma4_unified, f"{_GEMMA} attention_k_eq_v num_kv_shared_layers use_double_wide_mlp"
    ),
    "glm4v_text": DecoderType(partial(glm.load_decoder, qkv_bias=True)),
    "granite": DecoderType(granite, _GRANITE),
    "granite4_vision_text": DecoderType(granite, _GRANITE),
    "granite_docling_text": DecoderType(granite, _GRANITE),
    "hyperclovax": DecoderType(hyperclovax, f"{_GRANITE} use_post_norm"),
    "lfm2": DecoderType(
        lfm2, f"{_LFM} full_attn_idxs block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of"
    ),
    "lfm3": DecoderType(lfm3, f"{_LFM} sliding_window use_sandwich_norm use_attention_gate"),
    "llama": DecoderType(_llama),
    "ministral": DecoderType(mistral, _WINDOWS),
    "ministral3": DecoderType(ministral3, "sliding_window"),
    "mistral": DecoderType(mistral, "sliding_window"),
    "muse_glimmer_text": DecoderType(
        muse_glimmer, f"{_GEMMA} qk_scale_factor output_multiplier post_norm_eps layer_rope_theta"
    ),
    "paddleocr_vl_text": DecoderType(ernie_with_axes, "use_bias"),
    "qwen2": DecoderType(partial(_qwen, "2"), _QWEN),
    "qwen2_5_omni_text": DecoderType(partial(_qwen_with_axes, "2"), _QWEN),
    "qwen3": DecoderType(partial(_qwen, "3"), _QWEN),
    "qwen3_5_text": DecoderType(
        _qwen_hybrid,
        "layer_types linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads "
        "linear_num_value_heads",
    ),
    "qwen3_omni_moe_text": DecoderType(
        _qwen_with_experts,
        "num_experts num_experts_per_tok moe_intermediate_size decoder_sparse_step mlp_only_layers "
        "norm_topk_prob output_router_logits router_aux_loss_coef",
    ),
    "qwen3_vl_text": DecoderType(partial(_qwen_with_axes, "3")),
}
