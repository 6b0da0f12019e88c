"""Checkpoints with a published model's own settings, tokenizer and template, around tiny seeded weights."""

import json
import shutil

import tokenizers
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import randomized
from tests.support.minicpmv import Oracle
from tests.support.shared import shared_file

QWEN_VL = ("Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct", "Qwen3-VL-2B-Instruct", "Qwen3-VL-Embedding-8B")
# A head keeps its published size, for which the rotary sections are written.
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
_TOWER = {
    "depth": 2,
    "num_hidden_layers": 2,
    "num_heads": 2,
    "num_attention_heads": 2,
    "embed_dim": 32,
    "hidden_size": 32,
    "intermediate_size": 40,
    "out_hidden_size": 128,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0],
}


def save_published_qwen_vl(folder, name):
    """Where the samples lack a file, it is a sibling's."""
    _copy(folder, "Qwen3-VL-Embedding-8B", "tokenizer_config.json")
    if name.startswith("Qwen2"):
        _copy(folder, "Qwen2-VL-2B-Instruct", "chat_template.json")
    _shrunk(folder, name)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder / "weights")
    (folder / "weights/model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(folder / "weights")
    return folder


def save_published_minicpmv(folder):
    """Gives the oracle whose weights it saved."""
    config = _shrunk(folder, "MiniCPM-V-2_6")
    text = {key: config[key] for key in (*_TEXT, "vocab_size", "rope_theta", "tie_word_embeddings")}
    vision = {key: value for key, value in config["vision_config"].items() if key != "model_type"}
    oracle = randomized(Oracle(text, vision, queries=64, mean=[0.5] * 3, std=[0.5] * 3))
    save_file(oracle.state_dict(), folder / "model.safetensors")
    return oracle


def _shrunk(folder, name):
    """The index of the published shards stays, as it does when one file is saved over them."""
    _copy(folder, name, "*.j*")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(_TEXT)
    tower = config["vision_config"]
    tower |= {key: value for key, value in _TOWER.items() if key in tower}
    if "embed_dim" in tower:
        tower["hidden_size"] = _TEXT["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))

    # Its own added tokens end at <|im_end|>, which leaves the rest to the other files.
    source = shared_file("checkpoints/qwen-vocabulary")
    vocabulary, merges = tokenizers.models.BPE.read_file(
        str(source / "vocab.json"), str(source / "merges.txt")
    )
    core = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges).backend_tokenizer
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    core.save(str(folder / "tokenizer.json"), pretty=False)
    return config


def _copy(folder, name, pattern):
    for file in shared_file(f"checkpoints/{name}").glob(pattern):
        shutil.copyfile(file, folder / file.name)
