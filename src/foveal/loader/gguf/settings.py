"""What GGUF's fields say, under the names of config.json, and what they leave out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json
from foveal.loader.gguf.decoder_tensors import ROTARY_FACTORS
from foveal.loader.gguf.header import Header
from foveal.loader.gguf.vocabulary import has_whole_vocabulary
from foveal.utils.notices import notice_once


class _Family(NamedTuple):
    text: str  # transformers' name for the decoder alone, less "ForCausalLM"
    towers: Mapping[str, str] = {}  # by projector: that of the whole, less "ForConditionalGeneration"
    prefix: str = "model."  # of the decoder's tensors in the whole


_FAMILIES = {
    "llama": _Family("Llama", {"idefics3": "Idefics3"}, "model.text_model."),
    "qwen2": _Family("Qwen2"),
    "qwen3": _Family("Qwen3"),
    "qwen3moe": _Family("Qwen3Moe"),
    "qwen2vl": _Family("Qwen2", {"qwen2vl_merger": "Qwen2VL", "qwen2.5vl_merger": "Qwen2_5_VL"}),
    "qwen3vl": _Family("Qwen3", {"qwen3vl_merger": "Qwen3VL"}),
    "qwen3vlmoe": _Family("Qwen3Moe", {"qwen3vl_merger": "Qwen3VLMoe"}),
    "qwen35": _Family("Qwen3_5", {"qwen3vl_merger": "Qwen3_5"}),
    "qwen35moe": _Family("Qwen3_5Moe", {"qwen3vl_merger": "Qwen3_5Moe"}),
    "gemma4": _Family("Gemma4", {"gemma4v": "Gemma4"}, "model.language_model."),
}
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
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_OF_GEMMA = {
    "expert_used_count": "top_k_experts",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The tensors' shapes are checked in place of these.
_IMPLIED = (
    *("vocab_size", "attention.value_length", "n_deepstack_layers", "embedding_length_per_layer_input"),
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
)
_TOWER = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "patch_size": "patch_size",
}
_OF_SIGLIP = {
    "feed_forward_length": "intermediate_size",
    "image_size": "image_size",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
_QWENS_SPELLINGS = {
    "hidden_size": "embed_dim",
    "num_hidden_layers": "depth",
    "num_attention_heads": "num_heads",
}
_LARGEST_SIZE = 1 << 20  # tables are made from some sizes before the tensors can confirm them
_LAST_TOKEN = 3  # of GGUF's kinds of pooling, where 0 is none
PIXELS = "preprocessor_config.json"


@dataclass
class GgufConfig:
    """By a decoder's file, and any tower's."""

    architecture: str
    prefix: str = "model."
    text: dict[str, Any] = field(default_factory=dict)
    projector: str | None = None
    vision: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, Any] = field(default_factory=dict)  # at the top of the config
    pixels: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # what is not stated, and the file that has it


def has_towers(header: Header) -> bool:
    """Whether its decoder was made for one, whatever lies beside it."""
    name = header.fields["general.architecture"]
    return (
        "<image>" in header.fields["tokenizer.ggml.tokens"]
        if name == "llama"
        else bool(_family(header).towers)
    )


def stated_in(decoder: Header, tower: Header | None) -> GgufConfig:
    family = _family(decoder)
    stated = GgufConfig(f"{family.text}ForCausalLM")
    _read_decoder(decoder, stated)
    if tower:
        _read_tower(tower, decoder, family, stated)
    if not has_whole_vocabulary(decoder.fields):
        stated.missing["the rules of its tokenizer"] = "tokenizer.json"
    return stated


def _family(header: Header) -> _Family:
    name, kind = header.fields.get("general.architecture"), header.fields.get("general.type", "model")
    if name == "clip":
        raise CheckpointError(f"{header.name} holds only a tower. Name the model's other GGUF file.")
    if kind != "model":
        raise CheckpointError(f"{header.name} holds no model, but is of the type {kind!r}.")
    if name not in _FAMILIES:
        raise CheckpointError(
            f"{header.name} has the architecture {name!r}, which is not read from GGUF "
            f"(supported: {', '.join(_FAMILIES)}). Use the model's safetensors."
        )
    if (
        any("hadamard" in key for key in header.fields)
        or header.fields.get(f"{name}.attention.causal") is False
    ):
        raise CheckpointError(
            f"{header.name} has rotated weights or attends both ways, which is not supported."
        )
    return _FAMILIES[name]


def _under(fields: Json, prefix: str) -> dict[str, Any]:
    own = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    for key, value in own.items():
        if (
            isinstance(value, int)
            and value > _LARGEST_SIZE
            and not key.endswith(("context_length", "pixels"))
        ):
            raise ValueError(f"{prefix}{key} is {value}")
    return own


def _read_decoder(header: Header, stated: GgufConfig) -> None:
    name, tensors, text = header.fields["general.architecture"], header.tensors, stated.text
    own = _under(header.fields, f"{name}.")  # from which each field is taken as it is read
    text |= {field: own.pop(key) for key, field in _REQUIRED.items()}
    text["num_hidden_layers"] -= own.pop("nextn_predict_layers", 0)
    text["vocab_size"] = tensors["token_embd.weight"].shape[0]
    text["tie_word_embeddings"] = "output.weight" not in tensors
    if name == "qwen3vl":  # by which its embedder and its reranker are known, with a tower or without
        stated.outer["model_type"] = "qwen3_vl"
    if name == "gemma4":
        _read_gemma(own, stated)
    else:
        _read_layers(own, header, stated)
    if own.pop("pooling_type", 0) not in (0, _LAST_TOKEN):
        stated.missing["its way of pooling"] = "modules.json"
    if unread := sorted(own.keys() - _IMPLIED):
        notice_once(
            f"{header.name} sets {name}.{unread[0]}, which is not read. Answers may differ from its maker's."
        )


def _read_layers(own: dict[str, Any], header: Header, stated: GgufConfig) -> None:
    text, tensors = stated.text, header.tensors
    text |= {"head_dim": text["hidden_size"] // text["num_attention_heads"]}
    text |= {"num_key_value_heads": text["num_attention_heads"]}
    text |= {field: own.pop(key) for key, field in _OPTIONAL.items() if key in own}
    text["attention_bias"] = "blk.0.attn_output.bias" in tensors
    text["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    if "num_experts" in text:
        text |= {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}
    if "linear_num_value_heads" in text:
        own.pop("attention.recurrent_layers", None)
        text["linear_value_head_dim"] = own.pop("ssm.inner_size") // text["linear_num_value_heads"]
        kinds = (
            "linear" if f"blk.{i}.ssm_a" in tensors else "full" for i in range(text["num_hidden_layers"])
        )
        text["layer_types"] = [f"{kind}_attention" for kind in kinds]
    rope = {
        "rope_theta": own.pop("rope.freq_base", 10_000.0),  # the format's default
        "rope_type": own.pop("rope.scaling.type", "none").replace("none", "default"),
        "factor": own.pop("rope.scaling.factor", 1.0),
        "partial_rotary_factor": own.pop("rope.dimension_count", text["head_dim"]) / text["head_dim"],
    }
    if sections := own.pop("rope.dimension_sections", None):
        rope["mrope_section"] = sections[:3]
    if ROTARY_FACTORS in tensors:
        stated.missing["the rule that scales its positions"] = "config.json"
    else:
        text |= {"rope_parameters": rope, "rope_scaling": None}


def _read_gemma(own: dict[str, Any], stated: GgufConfig) -> None:
    """Its layers differ in their sizes, which the original gives and the tensors' shapes confirm."""
    stated.missing["how its layers attend"] = "config.json"
    stated.text |= {field: own.pop(key) for key, field in _OF_GEMMA.items() if key in own}
    kinds = ("sliding" if slides else "full" for slides in own.pop("attention.sliding_window_pattern"))
    stated.text["layer_types"] = [f"{kind}_attention" for kind in kinds]
    bases = {"full_attention": "rope.freq_base", "sliding_attention": "rope.freq_base_swa"}
    stated.text["rope_parameters"] = {kind: {"rope_theta": own.pop(key)} for kind, key in bases.items()}
    for key in (*_OPTIONAL, "rope.dimension_count"):
        own.pop(key, None)


def _read_tower(header: Header, decoder: Header, family: _Family, stated: GgufConfig) -> None:
    own = _under(header.fields, "clip.vision.")
    projector = own.get("projector_type") or header.fields.get("clip.projector_type")
    if projector is None:
        raise CheckpointError(f"{header.name} holds no vision tower. Name one in mmproj= (--mmproj).")
    if projector not in family.towers or own["projection_dim"] != stated.text["hidden_size"]:
        raise CheckpointError(
            f"{header.name} is a {projector} tower for a width of {own.get('projection_dim')}, which is not "
            f"supported with {decoder.name}, a {decoder.fields['general.architecture']} of width "
            f'{stated.text["hidden_size"]}. Name its own in mmproj= (--mmproj), or "" for none.'
        )
    stated.architecture = f"{family.towers[projector]}ForConditionalGeneration"
    stated.prefix, stated.projector = family.prefix, projector
    stated.vision = {field: own[key] for key, field in _TOWER.items()}
    stated.pixels = {key: own[key] for key in ("image_mean", "image_std")}
    if unread := sorted(own.keys() & {"image_min_pixels", "image_max_pixels"}):
        notice_once(
            f"{header.name} sets clip.vision.{unread[0]}, but the original's limits on pixels are used."
        )
    if projector != "idefics3":
        stated.missing |= {
            "the sizes that images take": PIXELS,
            "some of its tower's settings": "config.json",
        }
        return
    stated.vision |= {field: own[key] for key, field in _OF_SIGLIP.items()}
    stated.outer["scale_factor"] = own["projector.scale_factor"]
    stated.pixels["max_image_size"] = {"longest_edge": own["image_size"]}
    if "preproc_image_size" in own:
        stated.pixels["size"] = {"longest_edge": own["preproc_image_size"]}
    else:
        stated.missing["the size that images take"] = PIXELS


def disagreement(stated: GgufConfig, original: Json) -> str | None:
    """A size that shows the original to be another model."""
    text, vision = original.get("text_config") or original, original.get("vision_config") or {}
    sizes = [(name, text.get(name), stated.text[name]) for name in _QWENS_SPELLINGS]
    sizes += [
        (
            f"vision_config.{name}",
            vision.get(_QWENS_SPELLINGS.get(name)) or vision.get(name),
            stated.vision[name],
        )
        for name in _TOWER.values()
        if stated.vision
    ]
    return next((f"{name} is {its}, not {own}" for name, its, own in sizes if its not in (None, own)), None)


def config_of(stated: GgufConfig, original: Json) -> Json:
    """What the file states holds, since a fine-tuned model may depart from its original."""
    outer = {key: value for key, value in original.items() if key != "quantization_config"}
    text = {**(outer.get("text_config") or outer), **stated.text}
    if stated.architecture.startswith("Gemma"):
        rope = (outer.get("text_config") or outer)["rope_parameters"]
        text["rope_parameters"] = {kind: rope[kind] | own for kind, own in text["rope_parameters"].items()}
    if not stated.projector:
        return {**text, **stated.outer, "architectures": [stated.architecture]}
    if stated.projector == "idefics3":
        text["model_type"] = "llama"
        outer["vision_config"] = {**outer.get("vision_config", {}), **stated.vision}
    takes_video = stated.projector == "idefics3" and outer.get("model_type") == "smolvlm"
    return outer | {
        **stated.outer,
        "architectures": ["SmolVLMForConditionalGeneration" if takes_video else stated.architecture],
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
