"""Tiny checkpoints as GGUF files. The gguf package names, encodes and writes their tensors."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

_ARCHITECTURES = {  # by model type: the decoder's, and the projector's
    "llama": ("LLAMA", None),
    "qwen2": ("QWEN2", None),
    "qwen3": ("QWEN3", None),
    "idefics3": ("LLAMA", "idefics3"),
    "smolvlm": ("LLAMA", "idefics3"),
    "qwen2_vl": ("QWEN2VL", "qwen2vl_merger"),
    "qwen2_5_vl": ("QWEN2VL", "qwen2.5vl_merger"),
    "qwen3_vl": ("QWEN3VL", "qwen3vl_merger"),
    "qwen3_vl_moe": ("QWEN3VLMOE", "qwen3vl_merger"),
    "qwen3_5": ("QWEN35", "qwen3vl_merger"),
    "qwen3_5_moe": ("QWEN35MOE", "qwen3vl_merger"),
    "gemma4": ("GEMMA4", "gemma4v"),
}
_OF_TOWER = re.compile("visual|vision|connector")
# Those that the package's tables lack.
_NAMES = {
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"model\.layers\.(\d+)\.linear_attn\.dt_bias": r"blk.\1.ssm_dt.bias",
    r"visual\.merger\.linear_fc1(.*)": r"mm.0\1",
    r"visual\.merger\.linear_fc2(.*)": r"mm.2\1",
    r"visual\.merger\.norm(.*)": r"v.post_ln\1",
}
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# Where a block keeps its float16 factors, for the types that the package cannot encode.
_FACTORS = {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
_FACTORS |= {"IQ4_NL": [0], "IQ4_XS": [0]}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def with_verdict_tokens(source):
    """In the place of the last two words, and of the merges that make them."""
    core = json.loads((source / "tokenizer.json").read_text())
    model = core["model"]
    for word in ("yes", "no"):
        if word not in model["vocab"]:
            model["vocab"][word] = model["vocab"].pop("".join(model["merges"].pop()))
    (source / "tokenizer.json").write_text(json.dumps(core))
    return source


def encoded(weights, kind, generator):
    """Types that have no encoder get random codes, at the size of `weights`."""
    if kind.name not in _FACTORS:
        return gguf.quantize(weights, kind)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (weights.size // count, size), np.uint8)
    starts = np.array(_FACTORS[kind.name]) // 2
    # The second scales the minimums, which then centre the codes.
    ratios = [1, {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(kind.name)][: len(starts)]
    factors = generator.uniform(0.5, 1, (len(blocks), 1)) * ratios
    blocks.view(np.float16)[:, starts] = factors
    blocks.view(np.float16)[:, starts] = factors * weights.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*weights.shape[:-1], -1)


class Converted:
    """A test may change `fields`, `tensors`, `tower_fields` and `tower` before it saves them."""

    def __init__(self, source, choose=lambda name: "F32"):
        """`choose` names a matrix's type. One whose rows are no whole blocks stays as it is."""
        self.source, config = source, transformers.AutoConfig.from_pretrained(source)
        name, self._projector = _ARCHITECTURES[config.model_type]
        self._arch, self._text = gguf.MODEL_ARCH[name], config.get_text_config()
        self._vision = getattr(config, "vision_config", None)
        auto = (
            transformers.AutoModelForImageTextToText if self._projector else transformers.AutoModelForCausalLM
        )
        self._model = auto.from_pretrained(source, dtype=torch.float32)
        self.tensors, self.tower, generator = {}, {}, np.random.default_rng(0)
        tied = self._model.lm_head.weight is self._model.get_input_embeddings().weight
        for name, tensor in self._model.state_dict().items():
            if tied and name == "lm_head.weight":
                continue
            data, kind = tensor.numpy(), Type[choose(name)]
            is_exact = data.ndim < 2 or re.search(
                r"patch|conv1d|embedding_table|\.gate\.|router|expert_gate", name
            )
            if is_exact or data.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = Type.F32
            else:
                data = encoded(data, kind, generator)
                tensor.copy_(torch.tensor(gguf.dequantize(data, kind)))
            is_tower = bool(_OF_TOWER.search(name))
            name = re.sub(r"language_model\.|text_model\.|^model\.(?=visual)", "", name)
            for own, part in (self._of_tower if is_tower else self._of_decoder)(name, data):
                (self.tower if is_tower else self.tensors)[self._named(own, is_tower)] = part, kind
        if (divisors := self._rotary_divisors()) is not None:
            self.tensors["rope_freqs.weight"] = divisors.numpy(), Type.F32
        self.fields = self._decoder_fields() | _vocabulary_fields(source, self._text.vocab_size)
        self.tower_fields = self._projector and self._tower_fields(config)

    def save_dequantised(self, folder):
        shutil.copytree(self.source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        self._model.save_pretrained(folder)
        return folder

    def save(self, folder, name="tiny-Q8_0", **options):
        """Gives the decoder's file, or the name that its parts are made from."""
        folder.mkdir(exist_ok=True, parents=True)
        architecture = gguf.MODEL_ARCH_NAMES[self._arch]
        write(folder / f"{name}.gguf", architecture, self.fields, self.tensors, **options)
        if self.tower:
            write(folder / "mmproj-F16.gguf", "clip", self.tower_fields, self.tower)
        return folder / f"{name}.gguf"

    def fuse(self, name, *parts):
        for first in [key for key in self.tensors if f".{parts[0]}." in key]:
            data, kinds = zip(
                *(self.tensors.pop(first.replace(parts[0], part)) for part in parts), strict=True
            )
            self.tensors[first.replace(parts[0], name)] = np.concatenate(data), kinds[0]

    def _rotary_divisors(self):
        """From transformers' own frequencies, where the converter keeps no rule for them."""
        rope = self._text.rope_parameters
        kind, rope = ("full_attention_", rope["full_attention"]) if "full_attention" in rope else ("", rope)
        if rope.get("rope_type") not in ("llama3", "proportional"):
            return None
        frequencies = getattr(self._model.get_decoder().rotary_emb, f"{kind}inv_freq")
        plain = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        return (plain / frequencies).clamp(max=1e30)

    def _named(self, name, is_tower):
        for pattern, own in _NAMES.items():
            name = re.sub(f"^{pattern}$", own, name)
        if name.startswith(("blk.", "v.", "mm.")):
            return name
        if re.search("(layer_scalar|embedding_table|experts.[a-z_]*proj)$", name):
            name += ".weight"
        table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ if is_tower else self._arch, 8)
        own = table.get_name(name, _SUFFIXES)
        assert own, name
        return own

    def _of_decoder(self, name, data):
        text = self._text
        if self._arch.name == "LLAMA" and re.search("[qk]_proj", name):
            data = _swapped(data, 0, -1, 2, text.head_dim // 2)
        if name.endswith("gate_up_proj") and self._arch.name != "GEMMA4":
            names = (name.replace("gate_up", each) for each in ("gate", "up"))
            return zip(names, np.split(data, 2, axis=1), strict=True)
        if not self._arch.name.startswith("QWEN35") or name.endswith("linear_attn.norm.weight"):
            return [(name, data)]
        if "linear_attn" not in name:
            return [(name, data + 1 if name.endswith("norm.weight") else data)]
        keys, values = text.linear_num_key_heads, text.linear_num_value_heads
        data = -np.exp(data) if name.endswith("A_log") else data[:, 0] if "conv1d" in name else data
        first = 2 * keys * text.linear_key_head_dim * bool(re.search("qkv|conv1d", name))
        dealt = _swapped(data[first:], int("out_proj" in name), 1, keys, values // keys)
        return [(name, np.concatenate([data[:first], dealt]))]

    def _of_tower(self, name, data):
        if name == "visual.patch_embed.proj.weight":
            return [("v.patch_embd.weight", data[:, :, 0]), ("v.patch_embd.weight.1", data[:, :, 1])]
        if ".qkv." in name and self._projector != "qwen3vl_merger":
            return zip((name.replace("qkv", each) for each in "qkv"), np.split(data, 3), strict=True)
        if match := re.fullmatch(r"visual.deepstack_merger_list.(\d).(?:linear_)?(.*)", name):
            return [(f"v.deepstack.{self._vision.deepstack_visual_indexes[int(match[1])]}.{match[2]}", data)]
        if name.endswith("input_proj.weight"):
            side = self._vision.patch_size
            data = data.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
        name = name.replace("model.vision_tower.encoder", "vision_model.model").replace(".linear.w", ".w")
        return [(name, np.atleast_1d(data))]

    def _decoder_fields(self):
        text = self._text.to_dict()
        rope, own = text["rope_parameters"], {}
        fields = {
            "block_count": text["num_hidden_layers"],
            "context_length": text["max_position_embeddings"],
            "embedding_length": text["hidden_size"],
            "feed_forward_length": text.get("intermediate_size"),
            "attention.head_count": text["num_attention_heads"],
            "attention.head_count_kv": text["num_key_value_heads"],
            "attention.key_length": text.get("head_dim"),
            "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
            "rope.freq_base": rope.get("full_attention", rope)["rope_theta"],
            "rope.dimension_sections": "mrope_section" in rope and [*rope["mrope_section"], 0],
            "expert_count": text.get("num_experts") or text.get("num_local_experts"),
            "expert_used_count": text.get("num_experts_per_tok") or text.get("top_k_experts"),
            "expert_feed_forward_length": text.get("moe_intermediate_size"),
            "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size"),
        }
        if "linear_key_head_dim" in text:
            fields |= {
                "ssm.conv_kernel": text["linear_conv_kernel_dim"],
                "ssm.state_size": text["linear_key_head_dim"],
                "ssm.group_count": text["linear_num_key_heads"],
                "ssm.time_step_rank": text["linear_num_value_heads"],
                "ssm.inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
                "rope.dimension_count": text["head_dim"] // 4,
            }
        if "sliding_attention" in rope:
            fields |= {
                "rope.freq_base_swa": rope["sliding_attention"]["rope_theta"],
                "attention.sliding_window": text["sliding_window"],
                "attention.sliding_window_pattern": ["sliding" in kind for kind in text["layer_types"]],
                "attention.shared_kv_layers": text["num_kv_shared_layers"],
                "final_logit_softcapping": text["final_logit_softcapping"],
            }
            own = self._gemma_sizes(text)
        fields = {key: value for key, value in fields.items() if value} | own
        return {f"{gguf.MODEL_ARCH_NAMES[self._arch]}.{key}": value for key, value in fields.items()}

    def _gemma_sizes(self, text):
        layers = self._model.get_decoder().layers
        first, last = (layer.self_attn.head_dim for layer in (layers[0], layers[-1]))
        groups = (layer.self_attn.num_key_value_groups for layer in layers)
        return {
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
            "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
            "attention.head_count_kv": [text["num_attention_heads"] // each for each in groups],
            **dict.fromkeys(("attention.key_length", "rope.dimension_count"), last),
            **dict.fromkeys(("attention.key_length_swa", "rope.dimension_count_swa"), first),
        }

    def _tower_fields(self, config):
        vision = self._vision.to_dict()
        pixels = json.loads((self.source / "processor_config.json").read_text())["image_processor"]
        fields = {
            "projector_type": self._projector,
            "projection_dim": self._text.hidden_size,
            "embedding_length": vision.get("embed_dim") or vision["hidden_size"],
            "block_count": vision.get("depth") or vision["num_hidden_layers"],
            "attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
            "patch_size": vision["patch_size"],
            **{name: [float(x) for x in pixels[name]] for name in ("image_mean", "image_std")},
        }
        if self._projector == "idefics3":
            fields |= {
                "feed_forward_length": vision["intermediate_size"],
                "image_size": vision["image_size"],
                "attention.layer_norm_epsilon": vision["layer_norm_eps"],
                "projector.scale_factor": config.scale_factor,
                "preproc_image_size": pixels["size"]["longest_edge"],
            }
        return {f"clip.vision.{key}": value for key, value in fields.items()}


def _swapped(data, axis, *sizes):
    """Divides an axis by `sizes` and a remainder, and swaps the last two of `sizes`."""
    data = np.moveaxis(data, axis, 0)
    outer = len(data) // (sizes[1] * sizes[2]) if sizes[0] < 0 else sizes[0]
    swapped = data.reshape(outer, *sizes[1:], -1).swapaxes(1, 2).reshape(data.shape)
    return np.moveaxis(swapped, 0, axis)


def _vocabulary_fields(source, size):
    core = json.loads((source / "tokenizer.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    added = {token["id"]: "CONTROL" if token["special"] else "USER_DEFINED" for token in core["added_tokens"]}
    fields = {
        "model": "gpt2",
        "pre": "qwen2" if core["normalizer"] else "gpt-2",
        "tokens": tokenizer.convert_ids_to_tokens(range(size)),
        "token_type": [int(gguf.TokenType[added.get(index, "NORMAL")]) for index in range(size)],
        "merges": [" ".join(pair) for pair in core["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    own = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
    return own | {"tokenizer.chat_template": (source / "chat_template.jinja").read_text()}


def write(path, architecture, fields, tensors, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
