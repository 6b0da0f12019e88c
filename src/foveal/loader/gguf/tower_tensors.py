"""An mmproj file's tensors under the original's names, with what the converter did to them undone."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.decoder_tensors import renamed
from foveal.loader.gguf.header import Header
from foveal.loader.gguf.parts import Joined, Part


class _Names(NamedTuple):
    prefix: str
    blocks: str
    of_block: Mapping[str, str]
    outer: Mapping[str, str]


def _qwen(mlp: Mapping[str, str], merger: tuple[str, str, str]) -> _Names:
    block = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
    block |= {f"ffn_{name}": f"mlp.{own}" for name, own in mlp.items()}
    outer = {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
    outer |= zip(("v.post_ln", "mm.0", "mm.2"), (f"merger.{name}" for name in merger), strict=True)
    return _Names("visual.", "blocks", block, outer)


_QKV = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
_GATED = {name: f"{name}_proj" for name in ("gate", "up", "down")}
_GEMMA_LINEAR = {**_QKV, "attn_out": "self_attn.o_proj"} | {f"ffn_{k}": f"mlp.{v}" for k, v in _GATED.items()}
_NAMES = {
    "idefics3": _Names(
        "model.",
        "vision_model.encoder.layers",
        _QKV
        | {"ln1": "layer_norm1", "ln2": "layer_norm2", "attn_out": "self_attn.out_proj"}
        | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        {
            "v.patch_embd": "vision_model.embeddings.patch_embedding",
            "v.position_embd": "vision_model.embeddings.position_embedding",
            "v.post_ln": "vision_model.post_layernorm",
            "mm.model.fc": "connector.modality_projection.proj",
        },
    ),
    "qwen2vl_merger": _qwen({"up": "fc1", "down": "fc2"}, ("ln_q", "mlp.0", "mlp.2")),
    "qwen2.5vl_merger": _qwen(_GATED, ("ln_q", "mlp.0", "mlp.2")),
    "qwen3vl_merger": _qwen({"up": "linear_fc1", "down": "linear_fc2"}, ("norm", "linear_fc1", "linear_fc2")),
    "gemma4v": _Names(
        "model.",
        "vision_tower.encoder.layers",
        _GEMMA_LINEAR
        | {f"{name}.weight": f"{own}.linear.weight" for name, own in _GEMMA_LINEAR.items()}
        | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
        | {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
        {
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        },
    ),
}
_AUDIO = ("a.", "mm.a.")
_KERNEL = "v.patch_embd.weight"


def tower_tensors(header: Header, projector: str, vision: Json) -> dict[str, Part | Joined]:
    """`vision` has the tower's settings."""
    names = _NAMES[projector]
    parts = {name: Part.of(info) for name, info in header.tensors.items() if not name.startswith(_AUDIO)}
    parts = _with_mlps_named_rightly(parts, header.fields["clip.vision.embedding_length"])
    restored = (
        _as_gemmas(parts) if projector == "gemma4v" else _as_qwens(parts) if "qwen" in projector else parts
    )
    outer = dict(names.outer)
    for index, block in enumerate(vision.get("deepstack_visual_indexes") or ()):
        for name, own in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
            outer[f"v.deepstack.{block}.{name}"] = f"deepstack_merger_list.{index}.{own}"

    def own_name(name: str) -> str:
        match = re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name)
        return (
            f"{names.blocks}.{match[1]}.{renamed(match[2], names.of_block)}"
            if match
            else renamed(name, outer)
        )

    return {names.prefix + own_name(name): source for name, source in restored.items()}


def _with_mlps_named_rightly(parts: dict[str, Part], width: int) -> dict[str, Part]:
    """Files from before May 2025 call an MLP's first layer "down" and its last "up"."""
    if parts["v.blk.0.ffn_up.weight"].shape[1] == width:
        return parts
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda match: other[match[0]], name): p for name, p in parts.items()}


def _as_qwens(parts: Mapping[str, Part]) -> dict[str, Part | Joined]:
    """The file has a patch's kernel frame by frame, and may have queries, keys and values apart."""
    apart = dict(parts)
    joined = {_KERNEL: Joined([apart.pop(_KERNEL), apart.pop(f"{_KERNEL}.1")], new_axis=2)}
    for name in (name for name in parts if ".attn_q." in name):
        three = [apart.pop(name.replace("attn_q", each)) for each in _QKV]
        joined[name.replace("attn_q", "attn_qkv")] = Joined(three)
    return {**apart, **joined}


def _as_gemmas(parts: Mapping[str, Part]) -> dict[str, Part]:
    """The file has a patch's kernel with the channel first, and bounds as vectors of one value."""
    shape, channel_last = parts[_KERNEL].shape, partial(torch.permute, dims=(0, 2, 3, 1))
    kernel = replace(parts[_KERNEL], shape=(shape[0], math.prod(shape[1:])), change=channel_last)
    bounds = {
        name: replace(part, shape=()) for name, part in parts.items() if name.endswith(("_min", "_max"))
    }
    return {**parts, **bounds, _KERNEL: kernel}
