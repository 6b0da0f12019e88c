"""Gemma 4 in GGUF files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.layout import GgufLayout
from foveal.loader.gguf.parts import Part
from foveal.loader.gguf.positions import frequency_factors
from foveal.loader.gguf.tower import PATCH_KERNEL, QKV_NAMES, GgufTower
from foveal.loader.tensors import StoredTensor

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_FIELDS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SIZES = (
    *("feed_forward_length", "embedding_length_per_layer_input", "attention.head_count_kv"),
    *("attention.key_length", "attention.key_length_swa", "rope.dimension_count"),
)
_IMPLIED = ("attention.value_length_swa", "rope.dimension_count_swa")  # by the sizes of the heads
_MLP = ("gate", "up", "down")
_LAYER = {
    **GgufDecoder.layer_names,
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    **{f"ffn_{name}_exps": f"experts.{{}}.{name}_proj" for name in _MLP},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_OUTER = {
    **GgufDecoder.outer_names,
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_LINEAR = {
    **QKV_NAMES,
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
}
_BLOCK = {
    **_LINEAR,
    **{f"{name}.weight": f"{own}.linear.weight" for name, own in _LINEAR.items()},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_TOWER = {
    "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "model.vision_tower.std_bias",
    "v.std_scale": "model.vision_tower.std_scale",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}


class _Decoder(GgufDecoder):
    layer_names = _LAYER
    outer_names = _OUTER

    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        config.text |= {name: fields.pop(key) for key, name in _FIELDS.items() if key in fields}
        kinds = ("sliding" if slides else "full" for slides in fields.pop("attention.sliding_window_pattern"))
        config.text["layer_types"] = [f"{kind}_attention" for kind in kinds]
        bases = {"full_attention": "rope.freq_base", "sliding_attention": "rope.freq_base_swa"}
        config.text["rope_parameters"] = {
            kind: {"rope_theta": fields.pop(key)} for kind, key in bases.items()
        }
        sizes = {key: fields.pop(key) for key in (*_SIZES, *_IMPLIED) if key in fields}
        if sizes.keys() >= {*_SIZES}:
            _read_sizes(sizes, header, config.text)
        else:
            config.missing["the sizes of its layers"] = "config.json"

    def completed(self, text: Json, original: Json) -> Json:
        published = original.get("rope_parameters") or {}
        rope = {kind: published.get(kind, {}) | own for kind, own in text["rope_parameters"].items()}
        return {**original, **text, "rope_parameters": rope}


def _read_sizes(sizes: Json, header: "Header", text: dict[str, Any]) -> None:
    """A file gives a size either once, or for each layer."""
    kinds = text["layer_types"]
    inner, keys = (
        size if isinstance(size, list) else [size] * len(kinds)
        for size in (sizes["feed_forward_length"], sizes["attention.head_count_kv"])
    )
    dims = [sizes["attention.key_length" + "_swa" * (kind == "sliding_attention")] for kind in kinds]
    first_global = f"blk.{kinds.index('full_attention')}"
    text |= {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "per_layer_config": {
            index: {"head_dim": dims[index], "num_key_value_heads": keys[index]}
            for index in range(len(kinds))
        },
        "attention_k_eq_v": not {f"{first_global}.attn_{end}.weight" for end in ("v", "qkv")}
        & {*header.tensors},
        "hidden_size_per_layer_input": sizes["embedding_length_per_layer_input"],
        "enable_moe_block": bool(text.get("num_experts")),
    }
    if table := header.tensors.get("per_layer_token_embd.weight"):
        text["vocab_size_per_layer_input"] = table.shape[0]
    text["rope_parameters"]["full_attention"] |= {
        "rope_type": "default",
        "partial_rotary_factor": sizes["rope.dimension_count"] / sizes["attention.key_length"],
        **frequency_factors(header),
    }


class _Tower(GgufTower):
    projector = "gemma4v"
    blocks = "model.vision_tower.encoder.layers"
    block_names = _BLOCK
    outer_names = _TOWER
    known_fields = ()

    def restored(self, parts: dict[str, Part], vision: Json) -> Mapping[str, StoredTensor]:
        """The file has a patch's kernel with the channel first, and bounds as vectors of one value."""
        outputs, *inputs = parts[PATCH_KERNEL].shape
        channel_last = partial(torch.permute, dims=(0, 2, 3, 1))
        kernel = replace(parts[PATCH_KERNEL], shape=(outputs, math.prod(inputs)), change=channel_last)
        bounds = {name: replace(parts[name], shape=()) for name in parts if name.endswith(("_min", "_max"))}
        return {**parts, **bounds, PATCH_KERNEL: kernel}


GGUF = GgufLayout(["gemma4"], _Decoder(), _Tower(), "model.language_model.")
TEXT_GGUF = GgufLayout(["gemma4"], _Decoder())
