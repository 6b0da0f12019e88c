"""What each number format costs in accuracy, and gains in the rate of one stream.

python benchmarks/formats.py [IMAGE ...] [--model NAME] [--formats NAME ...] [--mm-processor-kwargs JSON]
python benchmarks/formats.py --pages PDF ... --model ibm-granite/granite-docling-258M

The first format answers each prompt greedily. The others are made to give the same answers, and their
distributions are compared with its own at every generated position.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import PIL.Image
import PIL.ImageDraw
import torch
from torch import Tensor

from foveal import LLM, SamplingParams
from foveal.core.step import Sample, SamplingMetadata
from foveal.media.pages import Page
from foveal.parsers import doctags
from foveal.worker import model_runner

FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "default": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "w8a8": {"quantization": "w8a8"},
}
QUESTIONS = ("Why is the sky blue?", "Write a short story about a lighthouse.", "How do I boil an egg?")
ANSWER_TOKENS, PAGE_TOKENS, TIMED_TOKENS, TIMED_RUNS = 64, 3000, 128, 3


def drawn_images() -> list[PIL.Image.Image]:
    chart, sign = (PIL.Image.new("RGB", (640, 480), colour) for colour in ("white", "skyblue"))
    pen = PIL.ImageDraw.Draw(chart)
    pen.text((320, 30), "Bicycles sold", "black", font_size=36, anchor="mm")
    for index, sold in enumerate((120, 310, 240, 180)):
        left = 70 + 140 * index
        pen.rectangle((left, 420 - sold, left + 90, 420), "steelblue")
        pen.text((left + 45, 400 - sold), str(sold), "black", font_size=26, anchor="mm")
        pen.text((left + 45, 445), str(2021 + index), "black", font_size=26, anchor="mm")
    pen = PIL.ImageDraw.Draw(sign)
    pen.rectangle((0, 380, 640, 480), "forestgreen")
    pen.rectangle((310, 250, 330, 420), "gray")
    pen.regular_polygon((320, 170, 120), 8, fill="red", outline="white", width=6)
    pen.text((320, 170), "STOP", "white", font_size=64, anchor="mm")
    return [chart, sign, PIL.Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 40).convert("RGB")]


def answer(llm: LLM, content: Any, forced: Sequence[int], most: int) -> Tensor:
    """The logits behind each token of the forced answer, or else of the greedy one: [tokens, vocabulary]."""
    rows: list[Tensor] = []

    def record(logits: Tensor, draw: SamplingMetadata) -> Sample:
        rows.append(logits.clone())
        return Sample(forced[len(rows) - 1] if forced else int(logits.argmax()))

    params = SamplingParams(
        temperature=0, max_tokens=len(forced) if forced else most, skip_special_tokens=False
    )
    with mock.patch.multiple(model_runner, sample=record, logits_needed=lambda _: None):
        llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    return torch.stack(rows)


def divergences(expected: Tensor, actual: Tensor) -> Tensor:
    """The KL at each position, from logits."""
    reference, ours = (logits.double().log_softmax(1) for logits in (expected, actual))
    return (reference.exp() * (reference - ours)).sum(1)


def decode_rate(llm: LLM) -> float:
    params = SamplingParams(temperature=0, max_tokens=TIMED_TOKENS + 1, ignore_eos=True)
    metrics = llm.chat([{"role": "user", "content": QUESTIONS[1]}], params, use_tqdm=False)[0].metrics
    assert metrics.first_token_time
    assert metrics.last_token_time
    return TIMED_TOKENS / (metrics.last_token_time - metrics.first_token_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument(
        "--mm-processor-kwargs", type=json.loads, help='{"do_image_splitting": false} is quicker'
    )
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[*FORMATS])
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("images", nargs="*", type=Path, default=[], help="by default, three are drawn")
    inputs.add_argument("--text-only", action="store_true", help="for a model that takes no images")
    inputs.add_argument("--pages", nargs="+", type=Path, help="convert the first page of each, whole")
    arguments = parser.parse_args()
    images = [] if arguments.text_only else arguments.images or drawn_images()
    request = {"type": "text", "text": "Describe this image in detail."}
    contents = [*([{"type": "image", "image": image}, request] for image in images), *QUESTIONS]
    most = PAGE_TOKENS if arguments.pages else ANSWER_TOKENS
    if arguments.pages:
        images = [Page(pdf, 1) for pdf in arguments.pages]
        contents = [[{"type": "image", "image": page}, doctags.PROMPT] for page in images]

    print("| Format | Mean KL | On images | Same top token | One stream, tokens/s |\n|---|---|---|---|---|")
    expected: list[Tensor] = []
    for name in arguments.formats:
        options = {"speculative_config": {"num_speculative_tokens": 0}, **FORMATS[name]}
        llm = LLM(arguments.model, mm_processor_kwargs=arguments.mm_processor_kwargs, **options)
        answers = [logits.argmax(1).tolist() for logits in expected] or [[] for _ in contents]
        actual = [
            answer(llm, content, forced, most) for content, forced in zip(contents, answers, strict=True)
        ]
        expected = expected or actual
        reference, ours = torch.cat(expected), torch.cat(actual)
        divergence = divergences(reference, ours)
        on_images = divergence[: sum(map(len, expected[: len(images)]))].mean()
        agreement = (reference.argmax(1) == ours.argmax(1)).double().mean()
        rate = max(decode_rate(llm) for _ in range(TIMED_RUNS))
        print(
            f"| {name} | {divergence.mean():.2g} | {on_images:.2g} | {agreement:.1%} | {rate:.0f} |",
            flush=True,
        )
        del llm
    print(f"\n{len(reference)} positions, on {len(images)} images and {len(contents) - len(images)} texts.")


if __name__ == "__main__":
    main()
