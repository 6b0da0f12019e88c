"""A model's peak memory, beside its files and a process that has only imported the engine.

python benchmarks/peak_memory.py MODEL [--tokenizer NAME]

It allocates as the `foveal` command does. It reads Linux's account of the process.
"""

import argparse
import re
from pathlib import Path

import PIL.Image

from foveal import LLM, SamplingParams
from foveal.cli.allocator import tune_allocator
from foveal.loader.entry import open_checkpoint
from foveal.models.registry import gguf_layouts
from foveal.options.engine import EngineConfig


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    options = vars(parser.parse_args())
    tune_allocator(None)
    peaks = {"Bare": peak_bytes()}
    llm = LLM(**options)
    peaks["Loaded"] = peak_bytes()
    photo = {"type": "image", "image": PIL.Image.effect_noise((1024, 768), 50)}
    contents = {"A short question": "Why is the sky blue?", "1,000 tokens": "hello there " * 500}
    for name, content in {**contents, "A photo": [photo, "What is this?"]}.items():
        params = SamplingParams(max_tokens=64, ignore_eos=True)
        llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
        peaks[name] = peak_bytes()
    files = sum(
        path.stat().st_size for path in open_checkpoint(EngineConfig(**options), gguf_layouts).weight_files()
    )
    print(f"| | Peak, GB | Above the bare process, over the files' {files / 1e9:.2f} GB |\n|---|---|---|")
    for name, peak in peaks.items():
        print(f"| {name} | {peak / 1e9:.2f} | {(peak - peaks['Bare']) / files:.2f} |")


if __name__ == "__main__":
    main()
