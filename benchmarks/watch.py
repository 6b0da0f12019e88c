"""What a sliding window saves, and whether a long watch grows.

python -m benchmarks.watch speed [--model NAME]   # 8 frames that move by one, in turns with the caches off
python -m benchmarks.watch memory                 # 20,000 frames through a pipe, on a tiny model
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
import psutil

from foveal import LLM, SamplingParams
from tests.support.checkpoints import save_idefics3
from tests.support.media_fixtures import counter_frame

FRAMES, TIMED_WINDOWS, MARKS = 8, 5, (2_000, 5_000, 10_000, 20_000)


def speed(model: str) -> None:
    pictures = np.random.default_rng(0).integers(0, 256, (FRAMES + TIMED_WINDOWS, 360, 640, 3), np.uint8)
    params, question = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), "What is happening?"
    uncached, ratios = LLM(model, enable_prefix_caching=False, mm_processor_cache_gb=0), []
    began = 0.0
    for output in LLM(model).watch(enumerate(pictures), question, params, every=1, window=FRAMES, live=False):
        own = time.perf_counter() - began
        if output.start:
            video = {
                "type": "video",
                "video": (pictures, {"fps": 1}),
                "start": output.start,
                "end": output.end,
            }
            began = time.perf_counter()
            (plain,) = uncached.chat([{"role": "user", "content": [video, question]}], params, use_tqdm=False)
            ratios.append((cold := time.perf_counter() - began) / own)
            print(
                f"{own:.2f} s against {cold:.2f} s; the same answer: {plain.outputs[0].text == output.text}"
            )
        began = time.perf_counter()
    print(f"{statistics.median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f})")


def broadcast(descriptor: int) -> None:
    with os.fdopen(descriptor, "wb") as pipe, av.open(pipe, "w", "mpegts") as output:
        stream = output.add_stream("libx264", rate=1, width=64, height=48, options={"preset": "ultrafast"})
        for number in range(MARKS[-1]):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(counter_frame(number), format="rgb24")))
        output.mux(stream.encode())


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        llm, (reading, writing) = LLM(save_idefics3(Path(folder), video=True)), os.pipe()
        threading.Thread(target=broadcast, args=(writing,), daemon=True).start()
        options = {"every": 1, "window": FRAMES, "live": False}
        for output in llm.watch(f"/dev/fd/{reading}", "What?", SamplingParams(max_tokens=2), **options):
            if output.end in MARKS:
                print(
                    f"{output.end:,.0f} frames: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    arguments = parser.parse_args()
    speed(arguments.model) if arguments.what == "speed" else memory()
