"""Tiny checkpoints with seeded weights, saved by transformers as real ones are."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_CORPUS = [
    "User: What is in this picture?\n\nAssistant: The picture shows a river, a bridge and a market.\n\n",
    "You are provided the following frames from a video. Describe the colours of the corners.",
]

PARTS_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}{{ message.role | capitalize }}: {% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}
{%- endfor %}<end_of_utterance>
{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"""

STRING_TEMPLATE = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role + '\\n' + message.content }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

TEXT_CONFIG = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def tiny_tokenizer(control_tokens, **named_tokens):
    """Byte-level, with a few dozen merges."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    )
    core.add_special_tokens(list(control_tokens))
    return transformers.TokenizersBackend(tokenizer_object=core, **named_tokens)


@torch.no_grad()
def randomized(model, seed=0):
    """Weights at which every tensor, biases and norms too, moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(
                values if "embed" in name and "patch" not in name else values / weight[0].numel() ** 0.5
            )
        else:
            weight.copy_(values * 0.1 + name.endswith("weight"))
    return model.eval()


def save_llama(folder, *, dtype=torch.float32, shard_size="1GB", **config):
    tokenizer = tiny_tokenizer(
        ["<|im_start|>", "<|im_end|>"], bos_token="<|im_start|>", eos_token="<|im_end|>"
    )
    tokenizer.chat_template = STRING_TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT_CONFIG | ids | config))
    randomized(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_idefics3(folder, *, video=False, tile=32, longest_edge=96, **text_config):
    """A tile has 8 x 8 patches and 16 tokens. With `video`, the architecture is SmolVLM2's."""
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    controls = [
        "<|im_start|>",
        "<global-img>",
        *cells,
        "<fake_token_around_image>",
        "<image>",
        "<end_of_utterance>",
    ]
    tokenizer = tiny_tokenizer(controls, bos_token="<|im_start|>", eos_token="<end_of_utterance>")
    sizes = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": tile}}
    name = "SmolVLM" if video else "Idefics3"
    parts = {
        "image_processor": getattr(transformers, f"{name}ImageProcessor")(**sizes),
        "tokenizer": tokenizer,
    }
    if video:
        parts["video_processor"] = transformers.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=64)
    processor = getattr(transformers, f"{name}Processor")(
        **parts, image_seq_len=16, chat_template=PARTS_TEMPLATE
    )
    processor.save_pretrained(folder)
    config = getattr(transformers, f"{name}Config")(
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
        }
        | TEXT_CONFIG
        | text_config,
        vision_config={
            "hidden_size": 40,
            "intermediate_size": 56,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": tile,
            "patch_size": tile // 8,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
    )
    randomized(getattr(transformers, f"{name}ForConditionalGeneration")(config)).save_pretrained(folder)
    return folder
