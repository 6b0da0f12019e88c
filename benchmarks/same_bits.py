"""Shows that a change keeps every bit of the answers of real models.

python -m benchmarks.same_bits FILE

The first run, before the change, writes FILE. A later run on the same machine compares with it.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

from foveal import LLM, LoRARequest, SamplingParams
from tests.support.adapters import linear_names, save_adapter

IMAGE_MODEL, VIDEO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=5, prompt_logprobs=1, ignore_eos=True)
SAMPLED = SamplingParams(n=2, seed=1, top_p=0.9, repetition_penalty=1.1, max_tokens=24, logprobs=5)


def picture(width, height, shift=0):
    y, x = np.mgrid[:height, :width]
    disc = (x - width // 3 - shift) ** 2 + (y - height // 2) ** 2 < (height // 4) ** 2
    return np.stack([np.where(disc, 230, x % 256), y % 256, (x + y) // 8 % 256], axis=-1).astype(np.uint8)


def logprobs(llm, part, params, **options):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "Describe this."}]}]
    (output,) = llm.chat(messages, params, use_tqdm=False, **options)
    rows = [*(output.prompt_logprobs or ()), *(row for answer in output.outputs for row in answer.logprobs)]
    return [[[token, entry.logprob.hex()] for token, entry in row.items()] for row in rows if row]


def answers():
    image = {"type": "image", "image": picture(900, 500)}
    small = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    with LLM(IMAGE_MODEL) as llm, tempfile.TemporaryDirectory() as folder:
        yield "image", logprobs(llm, image, GREEDY, **small)
        yield "image, sampled", logprobs(llm, image, SAMPLED, **small)
        reference = transformers.AutoModelForImageTextToText.from_pretrained(IMAGE_MODEL)
        save_adapter(reference, folder, linear_names(reference), lora_alpha=0.2)
        yield "adapter", logprobs(llm, image, GREEDY, lora_request=LoRARequest("a", 1, folder), **small)
    with LLM(VIDEO_MODEL, quantization="int8") as llm:
        clip = {"type": "video", "video": np.stack([picture(320, 240, 30 * frame) for frame in range(4)])}
        yield "clip, int8", logprobs(llm, clip, GREEDY)
    with LLM(VIDEO_MODEL) as llm:
        yield "clip", logprobs(llm, clip, GREEDY)


def main():
    file, now = Path(sys.argv[1]), dict(answers())
    if not file.exists():
        file.write_text(json.dumps(now))
        print(f"Recorded {sum(map(len, now.values()))} positions in {file}.")
        return
    before = json.loads(file.read_text())
    for name, rows in now.items():
        print(f"{name}: {len(rows)} positions, {'the same' if rows == before[name] else 'DIFFERENT'}")
    sys.exit(now != before)


if __name__ == "__main__":
    main()
