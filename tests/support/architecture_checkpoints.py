"""Saves a row of `ARCHITECTURES` as a checkpoint, and runs it in transformers."""

import copy

import torch
import transformers
from tokenizers import processors

from tests.support.architectures import ARCHITECTURES, END, PAD, START, TEXT
from tests.support.checkpoints import randomized, tiny_tokenizer

_NAMED = {
    "image_token": PAD,
    "context_image_token": PAD,
    "video_token": "<video>",
    "audio_token": "<audio>",
    **dict.fromkeys(("boi_token", "start_image_token", "image_start_token", "vision_start_token"), START),
    **dict.fromkeys(("eoi_token", "end_image_token", "image_end_token", "vision_end_token"), END),
    "vision_bos_token": START,
    "vision_eos_token": END,
    **dict.fromkeys(("image_break_token", "img_line_break_token"), "<break>"),
    **{
        f"{name}_{end}_token": f"<{name}_{end}>"
        for name in ("slice", "image_id", "video")
        for end in ("start", "end")
    },
    **dict.fromkeys(("audio_bos_token", "boa_token"), "<audio_start>"),
    **dict.fromkeys(("audio_eos_token", "eoa_token"), "<audio_end>"),
}
_TEMPLATE = """{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}
{{- part.text if part.type == 'text' else 'MARKER' }}{% endfor %}<eos>
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
_UNMAPPED = {"pil": transformers.VideoLlavaImageProcessor}


def _with_ids(value, vocabulary):
    if isinstance(value, dict):
        return {key: _with_ids(entry, vocabulary) for key, entry in value.items()}
    if isinstance(value, list):
        return [_with_ids(entry, vocabulary) for entry in value]
    is_token = isinstance(value, str) and (value.startswith("<") or value == "Ċ")
    return vocabulary[value] if is_token else value


def _best(by_backend):
    return by_backend.get("torchvision") or by_backend["pil"]


def _processor(name):
    own = ARCHITECTURES[name]
    tokens = dict.fromkeys(["<pad>", "<bos>", "<eos>", *_NAMED.values(), own.pad, *own.tokens])
    named = _NAMED | ({"image_token": own.pad} if own.pad in own.marker else {})
    tokenizer = tiny_tokenizer(
        tokens, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", extra_special_tokens=named
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    kind = transformers.CONFIG_MAPPING[own.classes or name]
    processor_class = transformers.PROCESSOR_MAPPING[kind]
    makers = {
        "tokenizer": lambda: tokenizer,
        "image_processor": lambda: _best(transformers.IMAGE_PROCESSOR_MAPPING.get(kind, _UNMAPPED))(
            **copy.deepcopy(own.images)
        ),
        "video_processor": lambda: _best(transformers.VIDEO_PROCESSOR_MAPPING[kind])(),
        "feature_extractor": lambda: transformers.FEATURE_EXTRACTOR_MAPPING[kind](),
    }
    parts = {part: makers[part]() for part in processor_class.get_attributes()}
    return processor_class(
        **parts, **own.processor or {}, chat_template=_TEMPLATE.replace("MARKER", own.marker)
    )


def save_architecture(folder, name, **text):
    own, processor = ARCHITECTURES[name], _processor(name)
    processor.save_pretrained(folder)
    vocabulary = processor.tokenizer.get_vocab()
    settings = {
        "text_config": TEXT | {"vocab_size": len(vocabulary)} | own.text | text,
        "vision_config": own.tower,
        "image_token_id": own.pad,
        **(own.config or {}),
    }
    config = transformers.AutoConfig.for_model(name, **_with_ids(settings, vocabulary))
    model = _tamed(randomized(transformers.AutoModelForImageTextToText.from_config(config)))
    model.generation_config = transformers.GenerationConfig(eos_token_id=vocabulary["<eos>"])
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _tamed(model):
    """Keeps the logits and the attention scores near the size of a real model's."""
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight /= 4
        elif ".experts." in name:
            weight *= weight.shape[1] ** 0.5
        elif model.config.model_type == "gemma4_unified" and name.endswith("q_norm.weight"):
            weight /= len(weight) ** 0.5  # its attention is unscaled
    for module in model.modules():
        if type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "MuseGlimmerTextCenteredRMSNorm"):
            module.weight -= 1  # which they add themselves
    return model


@torch.no_grad()
def reference(folder, text, images, answer, **options):
    """transformers' ids for a raw prompt, and its logits behind each token of `answer`."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = dict(processor(text=[text], images=images, return_tensors="pt", **options))
    token_ids, fed = inputs["input_ids"][0].tolist(), torch.tensor([answer[:-1]], dtype=torch.int64)
    tails = {
        "input_ids": fed,
        "attention_mask": fed * 0 + 1,
        "mm_token_type_ids": fed * 0,
        "token_type_ids": fed * 0,
    }
    inputs |= {name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items() if name in inputs}
    return token_ids, model(**inputs, use_cache=False).logits[0, -len(answer) :]
