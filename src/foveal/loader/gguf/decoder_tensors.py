"""A decoder's tensors under the original's names, with what the converter did to them undone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json
from foveal.loader.gguf.header import Header
from foveal.loader.gguf.parts import Part, transposed_order

_OUTER = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_MLP = ("gate", "up", "down")
# A name that has no .weight or .bias here keeps its own.
_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA_LAYER = _LAYER | {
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
ROTARY_FACTORS = "rope_freqs.weight"  # the original's settings take its place


def renamed(name: str, table: Mapping[str, str]) -> str:
    """An unknown name stays, and is then refused as one that the model has no place for."""
    module, _, end = name.rpartition(".")
    return table.get(name) or (f"{table[module]}.{end}" if module in table else name)


def decoder_tensors(header: Header, text: Json, prefix: str) -> dict[str, Part]:
    """`text` has the decoder's settings. Its modules' names start with `prefix`."""
    architecture = header.fields["general.architecture"]
    table = _GEMMA_LAYER if architecture == "gemma4" else _LAYER
    layers: dict[int, dict[str, Part]] = {}
    tensors = {}
    for name, info in header.tensors.items():
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            layers.setdefault(int(match[1]), {})[match[2]] = Part.of(info)
        elif name != ROTARY_FACTORS:
            own = "lm_head.weight" if name == "output.weight" else prefix + renamed(name, _OUTER)
            tensors[own] = Part.of(info)
    table_name = f"{prefix}{_OUTER['per_layer_token_embd']}.weight"
    if table_name in tensors and (
        reason := tensors[table_name].reason_to_widen
    ):  # it would be held in float32
        raise CheckpointError(f"{reason} are not supported for per-layer embeddings. Take Q4_K_M or Q8_0.")
    drafting = header.fields.get(f"{architecture}.nextn_predict_layers", 0)
    for index in layers.keys() - range(text["num_hidden_layers"], text["num_hidden_layers"] + drafting):
        for key, part in _unfused(layers[index], is_gated=architecture.startswith("qwen35")):
            own, expert = key if isinstance(key, tuple) else (key, None)
            tensors[f"{prefix}layers.{index}.{renamed(own, table).replace('{}', str(expert))}"] = part
    if architecture == "llama":
        return {name: _as_llamas(name, part, text) for name, part in tensors.items()}
    if architecture.startswith("qwen35"):
        return {name: _as_qwens(name, part, text) for name, part in tensors.items()}
    return tensors


def _unfused(layer: Mapping[str, Part], *, is_gated: bool) -> Iterator[tuple[str | tuple[str, int], Part]]:
    """Converters fuse some tensors, and stack the experts, whose names come with their numbers."""
    for name, part in layer.items():
        module, _, end = name.rpartition(".")
        rows = part.shape[0]
        if module == "attn_qkv_gate":
            parts = part.split(rows - layer["ssm_out.weight"].shape[1])
            yield from zip((f"attn_qkv.{end}", f"attn_gate.{end}"), parts, strict=True)
        elif module == "ssm_beta_alpha":
            yield from zip((f"ssm_beta.{end}", f"ssm_alpha.{end}"), part.split(rows // 2), strict=True)
        elif module == "attn_qkv" and "attn_output.weight" in layer:
            queries = layer["attn_output.weight"].shape[1] * (2 if is_gated else 1)
            parts = part.split(queries, (rows - queries) // 2)
            yield from zip((f"attn_{each}.{end}" for each in "qkv"), parts, strict=True)
        elif name == "ffn_gate_up_exps.weight":
            for index, both in enumerate(part.unstacked()):
                names = ("ffn_gate_exps.weight", index), ("ffn_up_exps.weight", index)
                yield from zip(names, both.split(both.shape[0] // 2), strict=True)
        elif name.endswith("_exps.weight"):
            yield from (((name, index), each) for index, each in enumerate(part.unstacked()))
        else:
            yield name, part


def _as_llamas(name: str, part: Part, text: Json) -> Part:
    """The file has each head's rows in the pairs that turn together, and the original in two halves."""
    if not re.search(r"\.[qk]_proj\.", name):
        return part
    dim = text["head_dim"]
    return replace(part, row_order=transposed_order(part.shape[0] // dim, dim // 2, 2))


def _as_qwens(name: str, part: Part, text: Json) -> Part:
    """Qwen3.5's file deals the value heads out to the key heads in turn, and the original in runs."""
    if name.endswith("shared_expert_gate.weight"):
        return replace(part, shape=(1, part.shape[-1]))
    if not (module := name.partition(".linear_attn.")[2].partition(".")[0]):
        return replace(part, change=partial(torch.sub, other=1)) if name.endswith("norm.weight") else part
    if module == "norm":
        return part
    keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
    each = 1 if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else text["linear_value_head_dim"]
    order = transposed_order(values // keys, keys, each=each)
    if module == "out_proj":  # heads are whole runs of codes, so this rounds nothing
        return replace(part, column_order=order)
    others = torch.arange(max(0, part.shape[0] - len(order)))  # the queries and keys
    part = replace(part, row_order=torch.cat([others, len(others) + order]))
    if module == "conv1d":
        return replace(part, shape=(part.shape[0], 1, part.shape[-1]))
    return replace(part, change=_log_of_negative) if module == "A_log" else part


def _log_of_negative(x: Tensor) -> Tensor:
    return x.neg().log()
