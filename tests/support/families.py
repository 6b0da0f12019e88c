"""Tiny checkpoints of the families with recurrent, windowed or sparse layers, and transformers' answers.

A `published` one starts from the real config and has the real template, so its heads keep their sizes.
"""

import copy
import json
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import randomized, tiny_tokenizer
from tests.support.qwen import IMAGE, TEMPLATE, VIDEO, qwen_tokenizer, reference_processor
from tests.support.shared import shared_file

_SIZES = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 44}
_HYBRID = _SIZES | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_SMALL_HEADS = {"head_dim": 32, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 5, "moe_intermediate_size": 24}
_THINKING = TEMPLATE.replace(
    "<|im_start|>assistant\n",
    "<|im_start|>assistant\n<think>\n{{ '' if enable_thinking else '\n</think>\n\n' }}",
)
_GEMMA_TEMPLATE = """{{ bos_token }}{{ '<|think|>' if enable_thinking }}
{%- for turn in messages %}<|turn>{{ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}
{{- part.text if part.type == 'text' else '<|' ~ part.type ~ '|>' }}{% endfor %}{% endif %}<turn|>
{% endfor %}{% if add_generation_prompt %}<|turn>model
{% endif %}"""
_GEMMA_TOKENS = [
    *("<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    *("<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio>", "<|audio|>", "<audio|>"),
]
_GLM_IMAGE = "<|begin_of_image|><|image|><|end_of_image|>"


def _hybrid_tokenizer():
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def _ids(tokenizer, **tokens):
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def _qwen(model_type, text, small):
    tokenizer, scale = (
        _hybrid_tokenizer(),
        {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    )
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**scale, size={"shortest_edge": 4096, "longest_edge": 2**24}),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**scale, size={"shortest_edge": 4096, "longest_edge": 25165824}),
        chat_template=_THINKING,
    )
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 25}
    tower |= {"deepstack_visual_indexes": [0]} if model_type == "qwen3_vl_moe" else {}
    ids = _ids(
        tokenizer,
        image="<|image_pad|>",
        video="<|video_pad|>",
        vision_start="<|vision_start|>",
        vision_end="<|vision_end|>",
    )
    config = {"model_type": model_type, "text_config": text, "vision_config": tower, **ids}
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}
    return processor, config, {"text_config": small | {"rope_parameters": rope}}


def _gemma(text, small, tower):
    named = {
        "image": "<|image|>",
        "boi": "<|image>",
        "eoi": "<image|>",
        "audio": "<|audio|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
    }
    tokenizer = tiny_tokenizer(
        _GEMMA_TOKENS,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens={f"{name}_token": token for name, token in named.items()},
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=_GEMMA_TEMPLATE,
    )
    tower = (
        _TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        | tower
    )
    text = _SIZES | {"vocab_size_per_layer_input": len(tokenizer), **_ids(tokenizer, pad="<pad>")} | text
    config = {"model_type": "gemma4", "text_config": text, "vision_config": tower, "audio_config": None}
    small = small | {
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 24,
        "final_logit_softcapping": 9.0,
    }
    return processor, config | _ids(tokenizer, **named, video="<|video|>"), {"text_config": small}


def _gemma_with_embeddings():
    kinds = ["sliding_attention", "full_attention"] * 3
    text = {
        "num_hidden_layers": 6,
        "layer_types": kinds,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
    }
    return _gemma(text, {"use_double_wide_mlp": True}, {"use_clipped_linears": True})


def _gemma_with_experts():
    text = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    text |= {
        "num_experts": 8,
        "top_k_experts": 5,
        "moe_intermediate_size": 24,
        "num_global_key_value_heads": 1,
    }
    small = {"enable_moe_block": True, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
    return _gemma(
        text | {"sliding_window": 50}, small | {"hidden_size_per_layer_input": 0}, {"standardize": True}
    )


def _glm():
    controls = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|image|>", "<|video|>"]
    brackets = {
        f"{kind}_{end}": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    tokenizer = tiny_tokenizer(
        [*controls, *brackets.values()], eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    template = (
        "{% for turn in messages %}<|{{ turn.role }}|>\n{% for part in turn.content %}"
        f"{{{{ part.text if part.type == 'text' else '{_GLM_IMAGE}' }}}}"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )
    images = transformers.Glm46VImageProcessor(size={"shortest_edge": 12544, "longest_edge": 9633792})
    processor = transformers.Glm46VProcessor(
        images, tokenizer, transformers.Glm46VVideoProcessor(), chat_template=template
    )
    config = {
        "model_type": "glm_ocr",
        "text_config": _SIZES | {"num_hidden_layers": 2, "pad_token_id": None, "num_nextn_predict_layers": 1},
        "vision_config": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 48},
        **_ids(tokenizer, image="<|image|>", video="<|video|>", **brackets),
    }
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
    return processor, config, {"text_config": {"head_dim": 16, "rope_parameters": rope}}


def _minicpmv():
    tokenizer, named = _hybrid_tokenizer(), {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        named |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    tokenizer.add_tokens(list(named.values()), special_tokens=True)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    processor = transformers.MiniCPMV4_6Processor(
        transformers.MiniCPMV4_6ImageProcessor(scale_resolution=112),
        transformers.MiniCPMV4_6VideoProcessor(scale_resolution=112),
        tokenizer,
        chat_template=_THINKING.replace("<|vision_start|>", "").replace("<|vision_end|>", ""),
    )
    config = {
        "model_type": "minicpmv4_6",
        "text_config": _HYBRID | {"model_type": "qwen3_5_text"},
        "vision_config": _TOWER
        | {"num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 14, "image_size": 980},
        "insert_layer_id": 1,
        **_ids(tokenizer, image="<|image_pad|>", video="<|video_pad|>"),
    }
    return processor, config, {"text_config": _SMALL_HEADS}


_SPARSE = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 28}
_SPARSE_VL = _SIZES | _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
# Each gives a processor, the settings of any tiny copy, and those that only an unpublished one takes.
_BUILDERS = {
    "qwen3.5": lambda: _qwen("qwen3_5", _HYBRID, _SMALL_HEADS),
    "qwen3.5-moe": lambda: _qwen("qwen3_5_moe", _SPARSE, _SMALL_HEADS),
    "qwen3-vl-moe": lambda: _qwen("qwen3_vl_moe", _SPARSE_VL, {"head_dim": 8}),
    "gemma-e": _gemma_with_embeddings,
    "gemma-moe": _gemma_with_experts,
    "glm-ocr": _glm,
    "minicpmv": _minicpmv,
}
NAMES = tuple(_BUILDERS)
PUBLISHED = {  # the config's folder, and the template's file
    "qwen3.5": ("Qwen3.5-0.8B", "Qwen3.5-0.8B/chat_template.jinja"),
    "qwen3.5-moe": ("Qwen3.5-35B-A3B", "Qwen3.8-27B/chat_template.jinja"),
    "gemma-e": ("gemma-4-E2B-it", "gemma-4-E2B-it/chat_template.jinja"),
    "gemma-moe": ("gemma-4-26B-A4B", "gemma-4-26B-A4B/chat_template.31B-it.jinja"),
    "glm-ocr": ("GLM-OCR", "GLM-OCR/chat_template.jinja"),
    "minicpmv": ("MiniCPM-V-4.6", "MiniCPM-V-4.6/chat_template.jinja"),
}
MARKERS = dict.fromkeys(NAMES, (IMAGE, VIDEO)) | {
    **dict.fromkeys(("gemma-e", "gemma-moe"), ("<|image|>", "<|video|>")),
    "glm-ocr": (_GLM_IMAGE, None),
    "minicpmv": ("<|image_pad|>", "<|video_pad|>"),
}
_UNREAD = {  # as the published checkpoints have
    "qwen3.5": "mtp.fc.weight",
    "gemma-e": "model.audio_tower.output_proj.weight",
    "glm-ocr": "model.language_model.layers.2.eh_proj.weight",
}


def _merged(base, changes):
    nested = {
        key: _merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and key in base
    }
    return base | changes | nested


def save_family(folder, name, *, published=False, **changes):
    processor, sizes, small = _BUILDERS[name]()
    sizes = _merged(sizes, changes)
    if published:
        source, template = (shared_file(f"checkpoints/{path}") for path in PUBLISHED[name])
        small, processor.chat_template = (
            json.loads((source / "config.json").read_text()),
            template.read_text(),
        )
    processor.save_pretrained(folder)
    ids = {"bos_token_id": None, "eos_token_id": processor.tokenizer.eos_token_id}
    settings = _merged(_merged(small, sizes), {"text_config": ids | {"vocab_size": len(processor.tokenizer)}})
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = _varied(
        randomized(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    )
    model.generation_config = transformers.GenerationConfig(**ids)
    model.save_pretrained(folder)
    if published:
        (folder / "config.json").write_text(json.dumps(settings))
    if name in _UNREAD:
        tensors = load_file(folder / "model.safetensors") | {_UNREAD[name]: torch.ones(2, 2)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def _varied(model):
    """So that states last, experts count, and every buffer moves the logits."""
    generator = torch.Generator().manual_seed(1)
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):  # which add 1 themselves
            module.weight -= 1
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        noise = torch.rand(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        elif ".experts." in name:
            tensor *= tensor.shape[1] ** 0.5
        elif name.endswith(("layer_scalar", "std_scale", "std_bias", "per_expert_scale")):
            tensor.copy_(0.5 + noise)
        # Rounding can swap the last chosen expert for the next. In a real model, that one has a small share.
        elif name.endswith("mlp.gate.weight"):
            tensor *= 4
        elif name.endswith("router.scale"):
            tensor.copy_(20 + 10 * noise)
        elif name.endswith(("put_min", "put_max")):
            tensor.copy_((1.5 + noise) * (1 if name.endswith("max") else -1))
        elif model.config.model_type == "gemma4" and name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5  # its attention is unscaled
        elif name.endswith(
            ("embed_tokens.weight", "embed_tokens_per_layer.weight", "embedding_projection.weight")
        ):
            tensor /= 4
    return model


@cache
def _reference_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def reference(folder, prompt, answer):
    """transformers' ids for a raw prompt, and its logits behind each token of `answer`."""
    data, options = prompt["multi_modal_data"], copy.deepcopy(prompt["mm_processor_kwargs"])
    mode = {name: options[name] for name in options.keys() & {"downsample_mode"}}
    if data["video"]:
        options |= {
            "videos": [pixels for pixels, _ in data["video"]],
            "video_metadata": [copy.deepcopy(metadata) for _, metadata in data["video"]],
            "do_sample_frames": False,
        }
    images = [data["image"]] if data["image"] else None
    inputs = dict(
        reference_processor(folder)(text=[prompt["prompt"]], images=images, return_tensors="pt", **options)
    )
    token_ids, fed = inputs["input_ids"][0].tolist(), torch.tensor([answer[:-1]], dtype=torch.int64)
    tails = {"input_ids": fed, "attention_mask": fed * 0 + 1, "mm_token_type_ids": fed * 0}
    inputs |= {name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items() if name in inputs}
    inputs.pop("video_metadata", None)
    model = _reference_model(folder)
    model.model.rope_deltas = None  # it would keep the last prompt's
    return token_ids, model(**inputs, **mode, use_cache=False).logits[0, -len(answer) :]
