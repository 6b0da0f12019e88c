"""Asks about a whole clip, and then about parts of it. Parts that overlap share their frames' work.

python examples/ask_clip.py clip.mp4 "What happens?" 30-38 34-42
"""

import argparse

from foveal import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("clip")
parser.add_argument("question")
parser.add_argument("parts", nargs="*", metavar="START-END", help="in seconds")
parser.add_argument("--frames", type=int, default=16, help="for the whole clip")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
arguments = parser.parse_args()

windows = [dict(zip(("start", "end"), map(float, part.split("-")), strict=True)) for part in arguments.parts]
with LLM(arguments.model) as llm:
    for options in [{"num_frames": arguments.frames}, *windows]:
        content = [{"type": "video", "video": arguments.clip, **options}, arguments.question]
        [result] = llm.chat(
            [{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=60)
        )
        [seen] = result.media
        times = seen.frame_times
        print(f"{times[0]:.0f} to {times[-1]:.0f} s, {len(times)} frames, {seen.num_encoded_units} encoded:")
        print(result.outputs[0].text.strip())
