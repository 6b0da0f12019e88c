"""A tiny MiniCPM-V 2.6, and an oracle for it composed of transformers' and torch's own layers."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

from tests.support.checkpoints import STRING_TEMPLATE, TEXT_CONFIG, randomized, tiny_tokenizer
from tests.support.engines import decoded
from tests.support.qwen import plant_outliers

QUERIES, PATCH, SCALE = 6, 4, 32  # a square slice has 8 x 8 patches
_MEAN, _STD = [0.4, 0.5, 0.6], [0.3, 0.25, 0.2]
_CONTROLS = ["<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"] + [
    f"<{slash}{name}>" for name in ("image", "slice", "image_id") for slash in ("", "/")
]


class _Resampler(nn.Module):
    def __init__(self, queries, input_width, width):
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.proj = nn.Parameter(torch.empty(width, width))
        self.kv_proj = nn.Identity() if input_width == width else nn.Linear(input_width, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.attn = nn.MultiheadAttention(width, width // 128)

    def forward(self, patches, rows, columns):
        x = self.ln_kv(self.kv_proj(patches))
        index, quarter = torch.arange(rows * columns)[:, None], x.shape[1] // 4
        periods = 10_000 ** (torch.arange(quarter) / quarter)
        across, down = index % columns / periods, index // columns / periods
        places = torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], dim=1)
        return self.ln_post(self.attn(self.ln_q(self.query), x + places, x)[0]) @ self.proj


class Oracle(nn.Module):
    """Its tensors have the published names."""

    def __init__(self, text, vision, queries=QUERIES, mean=_MEAN, std=_STD):
        super().__init__()
        self._patch, self._mean, self._std = vision["patch_size"], torch.tensor(mean), torch.tensor(std)
        self.llm = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text))
        self.vpm = Idefics2VisionTransformer(transformers.Idefics2VisionConfig(**vision))
        self.resampler = _Resampler(queries, vision["hidden_size"], text["hidden_size"])

    @torch.no_grad()
    def logits(self, token_ids, spans):
        """Each span's slice goes through the tower alone, so nothing is padded."""
        x = self.llm.get_input_embeddings()(torch.tensor(token_ids))
        for span in spans:
            pixels = (torch.tensor(span.unit.pixels) / 255 - self._mean) / self._std
            patches = self.vpm(pixels.permute(0, 3, 1, 2)).last_hidden_state[0]
            x[span.start : span.end] = self.resampler(patches, *(n // self._patch for n in pixels.shape[1:3]))
        return self.llm(inputs_embeds=x[None]).logits[0]


def save_minicpmv(folder, *, tower_width=40):
    """Gives the oracle whose weights it saved."""
    tokenizer = tiny_tokenizer(_CONTROLS, eos_token="<|im_end|>")
    tokenizer.chat_template = STRING_TEMPLATE
    tokenizer.save_pretrained(folder)
    text = TEXT_CONFIG | {"hidden_size": 256, "vocab_size": len(tokenizer), "tie_word_embeddings": False}
    vision = {
        "hidden_size": tower_width,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 16 * PATCH,
        "patch_size": PATCH,
    }
    oracle = randomized(Oracle(text, vision))
    save_file(oracle.state_dict(), folder / "model.safetensors")
    own = {
        "architectures": ["MiniCPMV"],
        "version": 2.6,
        "query_num": QUERIES,
        "drop_vision_last_layer": False,
    }
    (folder / "config.json").write_text(json.dumps(text | own | {"vision_config": vision}))
    settings = {"scale_resolution": SCALE, "norm_mean": _MEAN, "norm_std": _STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return oracle


def with_outliers(source, folder):
    """A copy with what large models have: a few huge channels in residual streams, norms and MLPs."""
    for file in source.glob("*"):
        shutil.copyfile(file, folder / file.name)
    tensors = load_file(source / "model.safetensors")
    plant_outliers(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def prompt_of(llm, messages):
    """The token ids and the units that a conversation becomes."""
    return decoded(llm, messages).prepared.prompt
