"""Gives a folder of a model's configs and tokenizer random weights at full size, for timing.

python benchmarks/random_checkpoint.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

target = Path(sys.argv[1]) / "model.safetensors"
if target.exists():
    raise SystemExit(f"{target} exists already.")
with torch.device("meta"):
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(target.parent)
    )
tensors = {}
for name, weight in model.named_parameters():  # a tied matrix comes once
    is_norm_weight = weight.ndim == 1 and name.endswith("weight")
    tensors[name] = torch.randn(weight.shape).mul_(0.02).add_(is_norm_weight).bfloat16()
save_file(tensors, target, {"format": "pt"})
print(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.2f} GB of 16-bit weights")
