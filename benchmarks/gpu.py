"""Times a Qwen3-VL-2B with random weights on a GPU, beside transformers in bfloat16. It downloads nothing.

python -m benchmarks.gpu [FLAGS OF foveal bench]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.support.qwen import save_qwen_vl

_TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
_VISION = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "depth": 24,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [5, 11, 17],
}


def save_full_size(folder: Path) -> None:
    """The tests' checkpoint, grown to the published sizes. Its tokenizer spells text byte by byte."""
    save_qwen_vl(folder, "3", tied=True)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= _TEXT
    config["vision_config"] |= _VISION
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    subprocess.run([sys.executable, Path(__file__).with_name("random_checkpoint.py"), folder], check=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU to time.")
    with tempfile.TemporaryDirectory() as folder:
        save_full_size(Path(folder))
        # The rest of the GPU is for transformers.
        flags = "--transformers --gpu-memory-utilization 0.5 --only photo,prefill,decode1,decode64"
        command = [Path(sys.executable).with_name("foveal"), "bench", folder, *flags.split(), *sys.argv[1:]]
        raise SystemExit(subprocess.run(command).returncode)


if __name__ == "__main__":
    main()
