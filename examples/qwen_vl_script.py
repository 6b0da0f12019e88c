"""Asks Qwen2.5-VL about an image and a video, as a vLLM script would: only the import of LLM differs.

    pip install transformers torchvision qwen-vl-utils
    python examples/qwen_vl_script.py Qwen/Qwen2.5-VL-3B-Instruct photo.jpg frame-*.jpg

One video file may stand in place of the frames, if torchcodec or decord is there for qwen-vl-utils to
read it with. foveal itself needs none of these packages: `LLM.chat` takes the files as they are.
"""

import argparse
from typing import Any

import torch
from qwen_vl_utils import process_vision_info
from transformers import AutoProcessor

from foveal import LLM, SamplingParams


def as_prompt(processor: Any, media: dict[str, Any], question: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": [media, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images, videos, video_kwargs = process_vision_info(messages, return_video_kwargs=True)
    data = {kind: items for kind, items in (("image", images), ("video", videos)) if items is not None}
    return {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": video_kwargs}


def main() -> None:
    parser = argparse.ArgumentParser(description="Asks Qwen2.5-VL about an image and a video.")
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("image")
    parser.add_argument("video", nargs="+", help="a video file, or its frames, two for each second")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()

    processor = AutoProcessor.from_pretrained(arguments.model)
    video = arguments.video if len(arguments.video) > 1 else arguments.video[0]
    pixels = {"min_pixels": 16 * 28 * 28, "max_pixels": 256 * 28 * 28}
    prompts = [
        as_prompt(processor, {"type": "image", "image": arguments.image, **pixels}, "What is this?"),
        as_prompt(processor, {"type": "video", "video": video, **pixels}, "What happens?"),
    ]

    llm = LLM(
        arguments.model,
        trust_remote_code=True,
        gpu_memory_utilization=0.9,
        enforce_eager=False,
        tensor_parallel_size=torch.cuda.device_count(),
        limit_mm_per_prompt={"image": 10, "video": 10},
        seed=0,
    )
    params = SamplingParams(
        temperature=0.1, top_p=0.001, top_k=-1, repetition_penalty=1.05, max_tokens=arguments.max_tokens
    )
    for kind, output in zip(("image", "video"), llm.generate(prompts, params), strict=True):
        print(f"{kind}: {output.outputs[0].text!r}")


if __name__ == "__main__":
    main()
