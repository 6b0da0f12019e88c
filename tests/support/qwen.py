"""Tiny Qwen checkpoints, saved by transformers, and what transformers computes with them."""

import copy
from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.checkpoints import STRING_TEMPLATE, TEXT_CONFIG, randomized
from tests.support.engines import greedy, noise, recorded_logits

START, END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = f"{START}<|image_pad|>{END}", f"{START}<|video_pad|>{END}"
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", START, END, "<|image_pad|>", "<|video_pad|>"]

TEMPLATE = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}
{%- endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_CLASS_NAMES = {"2": "Qwen2VL", "2.5": "Qwen2_5_VL", "3": "Qwen3VL"}
_TOWERS = {
    "2": {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": 48},
    "2.5": {
        "hidden_size": 32,
        "intermediate_size": 44,
        "out_hidden_size": 48,
        "window_size": 56,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    },
    "3": {
        "hidden_size": 32,
        "intermediate_size": 44,
        "out_hidden_size": 48,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 2],
    },
}
GENERATIONS = tuple(_CLASS_NAMES)


def qwen_tokenizer(vocabulary=None, merges=None):
    """By default bytes and a few merges, among them the full stop that joins a timestamp's bracket."""
    merges = merges or [(".", "<"), ("Ġ", "<"), ("Ġ", "s"), ("e", "r"), ("i", "s"), ("Ċ", "Ċ")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = vocabulary or {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges, eos_token="<|im_end|>")
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    return tokenizer


def save_qwen(folder, generation, *, outliers=False, **config):
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = STRING_TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = TEXT_CONFIG | {"vocab_size": len(tokenizer)} | ({"head_dim": 16} if generation == "3" else {})
    config = getattr(transformers, f"Qwen{generation}Config")(**sizes | config)
    model = randomized(getattr(transformers, f"Qwen{generation}ForCausalLM")(config))
    (_with_outliers(model) if outliers else model).save_pretrained(folder)
    return folder


def save_qwen_vl(folder, generation, *, outliers=False, tied=False, published_names=True, tokenizer=None):
    """Its patches and its limits on pixels are those of the published models."""
    name, tokenizer = _CLASS_NAMES[generation], tokenizer or qwen_tokenizer()
    if generation == "3":
        shared = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        images = transformers.Qwen2VLImageProcessor(**shared, size=_size(65536, 16777216))
        videos = transformers.Qwen3VLVideoProcessor(**shared, size=_size(4096, 25165824))
        text = {"head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [4, 2, 2]}}
    else:
        images = transformers.Qwen2VLImageProcessor(size=_size(3136, 12845056))
        videos = transformers.Qwen2VLVideoProcessor(size=_size(3136, 12845056))
        text = {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [1, 2, 3]}}
    processor = getattr(transformers, f"{name}Processor")(images, tokenizer, videos, chat_template=TEMPLATE)
    processor.save_pretrained(folder)

    start, end, image, video = tokenizer.convert_tokens_to_ids(CONTROL_TOKENS[2:])
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = getattr(transformers, f"{name}Config")(
        text_config=TEXT_CONFIG | {"num_hidden_layers": 3} | ids | text,
        vision_config={"depth": 3, "num_heads": 2} | _TOWERS[generation],
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=tied,
    )
    model = randomized(getattr(transformers, f"{name}ForConditionalGeneration")(config))
    model = _with_outliers(model) if outliers else model
    model.save_pretrained(folder, save_original_format=published_names)
    return folder


def _size(least, most):
    return {"shortest_edge": least, "longest_edge": most}


@torch.no_grad()
def plant_outliers(tensors):
    """As in trained models: a few huge channels in the residual streams, the norms, the MLPs and the keys."""
    for name, weight in tensors.items():
        if name.endswith(
            ("0.mlp.down_proj.weight", "0.mlp.fc2.weight", "0.mlp.linear_fc2.weight", "kv_proj.weight")
        ):
            weight[[3, 17]] *= 100
        elif name.endswith(("up_proj.weight", "mlp.fc1.weight", "mlp.linear_fc1.weight")):
            weight[5] *= 50
        elif name.endswith(("k_proj.bias", "k_norm.weight")):
            weight[-1] += 10
        elif name.endswith(("post_attention_layernorm.weight", "norm2.weight", "ln_kv.weight")):
            weight[11] *= 20
        elif name.endswith(("input_layernorm.weight", "norm1.weight")):
            weight[7] *= 10


def _with_outliers(model):
    plant_outliers(dict(model.named_parameters()))
    return model


def frames(count, width=84, height=56, seed=0):
    return np.stack([np.asarray(noise(width, height, seed + index)) for index in range(count)])


def timed(pixels, fps, source_fps=24):
    """(frames, metadata) of frames taken at `fps` from a longer clip."""
    stride = source_fps / fps
    indices = [round(index * stride) for index in range(len(pixels))]
    total = round(len(pixels) * stride)
    return pixels, {"fps": source_fps, "total_num_frames": total, "frames_indices": indices}


def raw_prompt(text, images=(), videos=(), **options):
    data = {"image": list(images), "video": list(videos)}
    return {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": options}


def text_only(max_tokens):
    """transformers would take a pad in the answer for one more of the prompt's."""
    return greedy(max_tokens, allowed_token_ids=list(range(256)))


def run(llm, prompt, max_tokens=4):
    """The output, the logits behind its tokens, and the prompt's positions [3, tokens]."""
    planner, prepared = llm._engine._planner, []
    prepare = planner.prepare
    with (
        recorded_logits() as rows,
        mock.patch.object(
            planner, "prepare", lambda *given: prepared.append(prepare(*given)) or prepared[-1]
        ),
    ):
        [output] = llm.generate(prompt, text_only(max_tokens))
    return output, torch.stack(rows), prepared[-1].prompt.positions


@cache
def reference_processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


@cache
def _reference_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


class Reference:
    """transformers on one raw prompt, whose videos are (frames, metadata)."""

    def __init__(self, folder, prompt):
        self._folder, data = folder, prompt["multi_modal_data"]
        options = copy.deepcopy(prompt["mm_processor_kwargs"])
        if data["video"]:
            options |= {
                "videos": [pixels for pixels, _ in data["video"]],
                "video_metadata": [copy.deepcopy(metadata) for _, metadata in data["video"]],
                "do_sample_frames": options.get("do_sample_frames", False),
            }
        self.inputs = reference_processor(folder)(
            text=[prompt["prompt"]], images=data["image"] or None, return_tensors="pt", **options
        )
        self.token_ids = self.inputs["input_ids"][0].tolist()

    def positions(self):
        return _reference_model(self._folder).model.get_rope_index(**self.inputs)[0][:, 0].numpy()

    @torch.no_grad()
    def logits(self, answer):
        """Behind each token of `answer`."""
        inputs, fed = dict(self.inputs), torch.tensor([answer[:-1]], dtype=torch.int64)
        tails = {"input_ids": fed, "attention_mask": fed * 0 + 1, "mm_token_type_ids": fed * 0}
        inputs |= {name: torch.cat([inputs[name], tail], dim=1) for name, tail in tails.items()}
        model = _reference_model(self._folder)
        model.model.rope_deltas = None  # it would keep the last prompt's
        return model(**inputs, use_cache=False).logits[0, -len(answer) :]
