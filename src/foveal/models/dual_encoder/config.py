"""Each tower's settings. Published configs leave out whatever equals transformers' defaults."""

from foveal.loader.checkpoint import Checkpoint, Json

_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP = {**_BASE, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP = {**_BASE, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}

SIGLIP: Json = {
    "vision": {**_SIGLIP, "image_size": 224, "patch_size": 16, "num_patches": 256},
    "text": {**_SIGLIP, "vocab_size": 32000, "max_position_embeddings": 64},
}
CLIP: Json = {
    "vision": {**_CLIP, "image_size": 224, "patch_size": 32},
    "text": {
        **_CLIP,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "vocab_size": 49408,
        "max_position_embeddings": 77,
    },
}


def tower_settings(checkpoint: Checkpoint, defaults: Json, tower: str) -> Json:
    """`tower` is "vision" or "text". The older of its two fields wins, as in transformers."""
    config = checkpoint.config
    return {**defaults[tower], **(config.get(f"{tower}_config_dict") or config.get(f"{tower}_config") or {})}
