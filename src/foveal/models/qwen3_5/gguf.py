"""Qwen3.5's decoder in GGUF files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig
from foveal.loader.gguf.decoder import GgufDecoder, split_attention
from foveal.loader.gguf.parts import Part, transposed_order
from foveal.models.qwen.gguf import QwenDecoder

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_FIELDS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_LAYER = {
    **GgufDecoder.layer_names,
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


class HybridDecoder(QwenDecoder):
    layer_names = _LAYER

    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        super().read_layers(fields, header, config)
        text = config.text
        text |= {name: fields.pop(key) for key, name in _FIELDS.items() if key in fields}
        text["linear_value_head_dim"] = fields.pop("ssm.inner_size") // text["linear_num_value_heads"]
        fields.pop("attention.recurrent_layers", None)
        text["layer_types"] = [
            "linear_attention" if f"blk.{index}.ssm_a" in header.tensors else "full_attention"
            for index in range(text["num_hidden_layers"])
        ]

    def split(self, module: str, part: Part, layer: Mapping[str, Part]) -> dict[str, Part]:
        if module == "attn_qkv_gate":
            qkv, gate = part.split(part.shape[0] - layer["ssm_out.weight"].shape[1])
            return {"attn_qkv": qkv, "attn_gate": gate}
        if module == "ssm_beta_alpha":
            beta, alpha = part.split(part.shape[0] // 2)
            return {"ssm_beta": beta, "ssm_alpha": alpha}
        if module == "attn_qkv" and "attn_output.weight" in layer:  # each query has a gate
            return split_attention(part, queries=2 * layer["attn_output.weight"].shape[1])
        return {module: part}

    def restored(self, name: str, part: Part, text: Json) -> Part:
        """The file deals the value heads out to the key heads in turn, and the original in runs."""
        if name.endswith("shared_expert_gate.weight"):
            return replace(part, shape=(1, part.shape[-1]))
        if not (module := name.partition(".linear_attn.")[2].partition(".")[0]):
            return replace(part, change=partial(torch.sub, other=1)) if name.endswith("norm.weight") else part
        if module == "norm":
            return part
        keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
        each = (
            1 if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else text["linear_value_head_dim"]
        )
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
