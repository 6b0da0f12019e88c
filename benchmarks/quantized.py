"""What a quantised checkpoint costs in accuracy, and gains in the rate of one stream.

python -m benchmarks.quantized [--model NAME] [--gguf FILE ...] [--pages PDF ...]

Without GGUF files of the model, compressed-tensors rounds its decoder to the nearest codes, with no
calibration. Each result is made to give the original's greedy answers, and is compared with the original and
with float32 on its own dequantised weights.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor

from benchmarks import formats
from foveal import LLM, SamplingParams
from foveal.loader.gguf import blocks
from foveal.loader.safetensors.checkpoint import SafetensorsCheckpoint
from foveal.media.pages import Page
from foveal.parsers import doctags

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
    schemes: Any = {"decoder": {"targets": ["re:.*text_model.*_proj"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            weight, arguments = module.weight.data, module.quantization_scheme.weights
            groups = weight.view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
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
    return LLM(model, speculative_config={"num_speculative_tokens": 0}, **options)


def by_compressed_tensors(model: str, options: dict[str, Any]) -> Iterator[tuple[str, LLM, LLM]]:
    """Each format's name, its engine, and the float32 engine of its dequantised weights."""
    for name, weights in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            quantised, plain = quantize(
                SafetensorsCheckpoint(model).weight_files()[0].parent, Path(folder), weights
            )
            yield name, load(quantised, **options), load(plain, dtype="float32", **options)


def from_gguf(files: Sequence[Path], options: dict[str, Any]) -> Iterator[tuple[str, LLM, LLM]]:
    for file in files:
        with mock.patch.dict(blocks._CODED, clear=True):  # so that the gguf package dequantises
            plain = load(file, dtype="float32", **options)
        yield file.stem, load(file, **options), plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--gguf", nargs="+", type=Path)
    parser.add_argument("--pages", nargs="+", type=Path, help="convert the first page of each, whole")
    arguments = parser.parse_args()
    request, most = "Describe this image in detail.", formats.ANSWER_TOKENS
    options: dict[str, Any] = {"mm_processor_kwargs": {"do_image_splitting": False}}
    contents = [
        *([{"type": "image", "image": x}, request] for x in formats.drawn_images()),
        *formats.QUESTIONS,
    ]
    if arguments.pages:
        request, most, options = doctags.PROMPT, formats.PAGE_TOKENS, {}
        contents = [[{"type": "image", "image": Page(pdf, 1)}, request] for pdf in arguments.pages]
    original = load(arguments.model, **options)
    answers = [formats.answer(original, content, [], most).argmax(1).tolist() for content in contents]

    def logits(llm: LLM) -> Tensor:
        return torch.cat([formats.answer(llm, *each, most) for each in zip(contents, answers, strict=True)])

    def prompt_ids(llm: LLM) -> list[list[int]]:
        chats = [[{"role": "user", "content": content}] for content in contents]
        return [
            each.prompt_token_ids for each in llm.chat(chats, SamplingParams(max_tokens=1), use_tqdm=False)
        ]

    expected = logits(original)
    print("| Weights | Same prompts | Same top token | Mean KL | From its dequantised weights | One stream |")
    print("|---|---|---|---|---|---|")
    engines = (
        from_gguf(arguments.gguf, options)
        if arguments.gguf
        else by_compressed_tensors(arguments.model, options)
    )
    for name, llm, plain in engines:
        actual, is_same = logits(llm), prompt_ids(llm) == prompt_ids(original)
        agreement = (expected.argmax(1) == actual.argmax(1)).double().mean()
        lost, own = (formats.divergences(each, actual).mean() for each in (expected, logits(plain)))
        speed = statistics.median(
            formats.decode_rate(llm) / formats.decode_rate(original) for _ in range(formats.TIMED_RUNS)
        )
        print(f"| {name} | {is_same} | {agreement:.1%} | {lost:.2g} | {own:.2g} | {speed:.1f} |", flush=True)
    print(f"\n{len(expected)} positions.")


if __name__ == "__main__":
    main()
