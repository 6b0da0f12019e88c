"""What a quantised checkpoint costs in accuracy, and gains in the rate of one stream.

python -m benchmarks.quantized

compressed-tensors rounds SmolVLM's decoder to the nearest codes, with no calibration. Each result is made to
give the original's greedy answers, and is compared with the original and with float32 on its own dequantised
weights.
"""

import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor

from benchmarks.formats import ANSWER_TOKENS, QUESTIONS, TIMED_RUNS, answer, decode_rate, drawn_images
from foveal import LLM
from foveal.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCHEMES: dict[str, dict[str, Any]] = {
    "FP8": {"type": "float", "strategy": "channel"},
    "8 bits, by row": {"num_bits": 8, "strategy": "channel"},
    "4 bits, in groups of 32": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
}


def quantize(source: Path, folder: Path, weights: dict[str, Any]) -> tuple[Path, Path]:
    """Gives the quantised checkpoint, and the float one of its dequantised weights."""
    model: Any
    plain: Any
    model, plain = (
        transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        for _ in range(2)
    )
    groups: Any = {"decoder": {"targets": ["re:.*text_model.*_proj"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            weight, arguments = module.weight.data, module.quantization_scheme.weights
            blocks = weight.view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments)
            module.weight_scale.data.copy_(scale)
            module.weight_zero_point.data.copy_(zero)
            plain.get_submodule(name).weight.data = fake_quantize(weight, scale, zero, arguments)
    compressor: Any = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folders = folder / "quantised", folder / "float"
    for each, saved in zip(folders, (model, plain), strict=True):
        shutil.copytree(
            source, each, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile
        )
        saved.save_pretrained(each)
    compressor.update_config(str(folders[0]))
    return folders


def load(model: str | Path, **options: Any) -> LLM:
    one_tile, no_drafts = {"do_image_splitting": False}, {"num_speculative_tokens": 0}
    return LLM(model, mm_processor_kwargs=one_tile, speculative_config=no_drafts, **options)


def mean_kl(expected: Tensor, actual: Tensor) -> float:
    reference, ours = (logits.double().log_softmax(1) for logits in (expected, actual))
    return float((reference.exp() * (reference - ours)).sum(1).mean())


def main() -> None:
    source, original = Checkpoint(MODEL).weight_files()[0].parent, load(MODEL)
    request = "Describe this image in detail."
    contents = [*([{"type": "image", "image": image}, request] for image in drawn_images()), *QUESTIONS]
    answers = [answer(original, content, [], ANSWER_TOKENS).argmax(1).tolist() for content in contents]

    def logits(llm: LLM) -> Tensor:
        return torch.cat([answer(llm, *each, ANSWER_TOKENS) for each in zip(contents, answers, strict=True)])

    expected = logits(original)
    print("| Weights | Mean KL from the original | From its dequantised weights | One stream's speed |")
    print("|---|---|---|---|")
    for name, weights in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            quantised, plain = quantize(source, Path(folder), weights)
            actual = logits(llm := load(quantised))
            own = mean_kl(logits(load(plain, dtype="float32")), actual)
            speed = statistics.median(decode_rate(llm) / decode_rate(original) for _ in range(TIMED_RUNS))
        print(f"| {name} | {mean_kl(expected, actual):.2g} | {own:.2g} | {speed:.1f} |", flush=True)
    print(f"\n{len(expected)} positions.")


if __name__ == "__main__":
    main()
