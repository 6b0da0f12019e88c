"""The text models of this folder in GGUF files. Mistral's files are Llama's."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from foveal.errors import CheckpointError
from foveal.layers.decoder_config import GLOBAL, WINDOWED, mostly_windowed
from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.parts import Part
from foveal.models.llama.gguf import LlamaDecoder

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_GEMMA_27B_DEPTH = 62
_GEMMA_LAYER = {
    **GgufDecoder.layer_names,
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_LFM_LAYER = {
    **GgufDecoder.layer_names,
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"},
    "ffn_norm": "ffn_norm",
    **{f"ffn_{name}": f"feed_forward.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
}
_LFM_OUTER = {"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"}


class _Ernie(GgufDecoder):
    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        config.text["use_bias"] = config.text["attention_bias"]


class _Gemma3(GgufDecoder):
    layer_names = _GEMMA_LAYER

    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        text, near = config.text, {"rope_theta": fields.pop("rope.freq_base_swa", 10_000.0)}
        text["rope_parameters"] = {GLOBAL: text["rope_parameters"], WINDOWED: near}
        text["final_logit_softcapping"] = fields.pop("final_logit_softcapping", None)
        text["sliding_window"] = window = fields.pop("attention.sliding_window", None)
        text["layer_types"] = mostly_windowed(text["num_hidden_layers"], 6 if window else 1)

    def completed(self, text: Json, original: Json) -> Json:
        """A file does not state how queries are scaled. llama.cpp knows the one model that differs."""
        is_largest = text["num_hidden_layers"] == _GEMMA_27B_DEPTH
        scalar = text["hidden_size"] // text["num_attention_heads"] if is_largest else text["head_dim"]
        return {"query_pre_attn_scalar": scalar, **original, **text}

    def restored(self, name: str, part: Part, text: Json) -> Part:
        return replace(part, change=partial(torch.sub, other=1)) if name.endswith("norm.weight") else part


class _Granite(LlamaDecoder):
    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        if not fields.get("rope.scaling.finetuned", True):  # which in Granite's files turns rotation off
            raise CheckpointError(f"{header.name} has no rotary positions, which is not supported.")
        config.text |= {name: fields.pop(key, 0) or 1.0 for key, name in _MULTIPLIERS.items()}
        config.text["attention_multiplier"] = fields.pop("attention.scale", 0) or None


class _Lfm2(GgufDecoder):
    layer_names = _LFM_LAYER
    outer_names = _LFM_OUTER

    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        text = config.text
        text |= {
            "layer_types": [GLOBAL if heads else "conv" for heads in text["num_key_value_heads"]],
            "num_key_value_heads": max(text["num_key_value_heads"]),
            "conv_L_cache": fields.pop("shortconv.l_cache"),
            "norm_eps": text["rms_norm_eps"],
            "tie_embedding": text["tie_word_embeddings"],
            "block_ff_dim": text["intermediate_size"],
            "block_auto_adjust_ff_dim": False,
        }

    def restored(self, name: str, part: Part, text: Json) -> Part:
        return replace(part, shape=(part.shape[0], 1, part.shape[-1])) if ".conv.conv." in name else part


LAYOUTS = {
    "Ernie4_5ForCausalLM": GgufLayout(["ernie4_5"], _Ernie()),
    "Gemma3ForCausalLM": GgufLayout(["gemma3"], _Gemma3()),
    "GraniteForCausalLM": GgufLayout(["granite"], _Granite()),
    "Lfm2ForCausalLM": GgufLayout(["lfm2"], _Lfm2()),
}
