"""A decoder in a GGUF file: its fields and tensors under the original's names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.config import GgufConfig, fields_under, refuse_unread
from foveal.loader.gguf.parts import Part
from foveal.loader.gguf.positions import DIVISORS, rope_parameters

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

_REQUIRED = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "context_length": "max_position_embeddings",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_NEUTRAL: Mapping[str, Collection[object]] = {
    **dict.fromkeys(("vocab_size", "attention.value_length", "n_deepstack_layers"), ()),  # as the shapes show
    **dict.fromkeys(("rope.scaling.finetuned", "attention.layer_norm_epsilon"), ()),  # which most ignore
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm", "rope.scaling.attn_factor"), (1,)),
    "expert_gating_func": (1,),  # a softmax
    "attention.sliding_window": (0,),
    "rope.section_order": ("tyxz",),
    "tensor_data_layout": ("reference",),
}
_POOLINGS = {0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: None}  # the last is a reranker's
_CLASSIFIER = "cls.output.weight"
_HEAD = {"output.weight": "lm_head.weight", _CLASSIFIER: "lm_head.verdict"}
_UNUSED = (".input_scale", ".k_scale", ".v_scale")  # as activations and the KV cache keep 16 bits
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
}


def renamed(name: str, table: Mapping[str, str]) -> str:
    """An unknown name stays, and is then refused as one that the model has no place for."""
    module, _, end = name.rpartition(".")
    return table.get(name) or (f"{table[module]}.{end}" if module in table else name)


class GgufDecoder:
    """This base reads a decoder that has Llama's layers, or experts. A family overrides what differs."""

    layer_names: Mapping[str, str] = _LAYER
    outer_names: Mapping[str, str] = {"token_embd": "embed_tokens", "output_norm": "norm"}
    stop_tokens: Sequence[str] = ()  # beside those that the file names

    def read_config(self, header: "Header") -> GgufConfig:
        architecture = header.architecture
        fields = fields_under(header.fields, f"{architecture}.")
        config = GgufConfig({name: fields.pop(key) for key, name in _REQUIRED.items()})
        config.text["num_hidden_layers"] -= fields.pop("nextn_predict_layers", 0)
        config.text["vocab_size"] = header.tensors["token_embd.weight"].shape[0]
        # A reranker's head is cut down to two rows, so its file does not tell whether the head was tied.
        config.text["tie_word_embeddings"] = not _HEAD.keys() & header.tensors.keys()
        self.read_layers(fields, header, config)
        config.pooling = _POOLINGS[fields.pop("pooling_type", 0)]
        neutral = {**_NEUTRAL, "embedding_length_out": [config.text["hidden_size"]]}
        if _CLASSIFIER in header.tensors:
            neutral["classifier.output_labels"] = [["yes", "no"]]
            config.outer["classifier_from_token"] = ["no", "yes"]
        refuse_unread(header.name, f"{architecture}.", fields, neutral)
        return config

    def read_layers(self, fields: dict[str, Any], header: "Header", config: GgufConfig) -> None:
        """Takes each field that it reads out of `fields`, since any that is left is refused."""
        text = config.text
        text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
        text["num_key_value_heads"] = text["num_attention_heads"]
        text |= {name: fields.pop(key) for key, name in _OPTIONAL.items() if key in fields}
        text["attention_bias"] = "blk.0.attn_output.bias" in header.tensors
        text["mlp_bias"] = "blk.0.ffn_down.bias" in header.tensors
        if text.get("num_experts"):
            text |= {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
        text |= {"rope_parameters": rope_parameters(fields, header, text), "rope_scaling": None}

    def completed(self, text: Json, original: Json) -> Json:
        """What the file states holds, since a fine-tuned model may depart from its original."""
        return {**original, **text}

    def tensors(self, header: "Header", text: Json, prefix: str) -> dict[str, Part]:
        """`text` has the decoder's settings. Its modules' names start with `prefix`."""
        layers: dict[int, dict[str, Part]] = {}
        tensors = {}
        parts = {name: Part.of(info) for name, info in header.tensors.items() if not name.endswith(_UNUSED)}
        for name, part in parts.items():
            if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
                layers.setdefault(int(match[1]), {})[match[2]] = part
            elif name in _HEAD:
                tensors[_HEAD[name]] = part
            elif name != DIVISORS:
                tensors[prefix + renamed(name, self.outer_names)] = part
        depth = text["num_hidden_layers"]
        drafting = range(depth, depth + header.fields.get(f"{header.architecture}.nextn_predict_layers", 0))
        for index in layers.keys() - drafting:
            for key, part in self._unfused(layers[index]):
                name, expert = key if isinstance(key, tuple) else (key, None)
                own = renamed(name, self.layer_names).replace("{}", str(expert))
                tensors[f"{prefix}layers.{index}.{own}"] = part
        return {name: self.restored(name, part, text) for name, part in tensors.items()}

    def restored(self, name: str, part: Part, text: Json) -> Part:
        """Undoes what the converter did to a tensor, which has its original's name by now."""
        return part

    def split(self, module: str, part: Part, layer: Mapping[str, Part]) -> dict[str, Part]:
        """The modules that the converter fused into this one, or else this one alone."""
        if module == "attn_qkv" and "attn_output.weight" in layer:
            return split_attention(part, queries=layer["attn_output.weight"].shape[1])
        return {module: part}

    def _unfused(self, layer: Mapping[str, Part]) -> Iterator[tuple[str | tuple[str, int], Part]]:
        """The experts are stacked in the file, and their names come with their numbers.

        A matrix, or each expert, may have one more scale beside those of its blocks, as in NVFP4.
        """
        scales = {
            name.replace(".scale", ".weight"): part.values()
            for name, part in layer.items()
            if name.endswith(".scale") and name not in self.layer_names
        }
        for name, part in layer.items():
            module, dot, end = name.partition(".")
            if end == "scale" and f"{module}.weight" in scales.keys() & layer.keys():
                continue
            each = part.unstacked() if name.endswith("_exps.weight") else [part]
            if name in scales:
                each = [replace(own, factor=factor) for own, factor in zip(each, scales[name], strict=True)]
            if name == "ffn_gate_up_exps.weight":
                for index, both in enumerate(each):
                    names = ("ffn_gate_exps.weight", index), ("ffn_up_exps.weight", index)
                    yield from zip(names, both.split(both.shape[0] // 2), strict=True)
            elif name.endswith("_exps.weight"):
                yield from (((name, index), expert) for index, expert in enumerate(each))
            else:
                yield from (
                    (own + dot + end, piece) for own, piece in self.split(module, each[0], layer).items()
                )


def split_attention(part: Part, queries: int) -> dict[str, Part]:
    keys = (part.shape[0] - queries) // 2
    return dict(zip(("attn_q", "attn_k", "attn_v"), part.split(queries, keys), strict=True))
