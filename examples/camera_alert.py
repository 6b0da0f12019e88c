"""Watches a camera, and raises an alert when the answer to a question turns to yes.

python examples/camera_alert.py rtsp://camera.local/stream "Is a person at the door?"

A URL with a password goes in the variable FOVEAL_WATCH_SOURCE, where other users cannot see it.
"""

import argparse
import os

from foveal import LLM, SamplingParams, StructuredOutputsParams

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
source = os.environ.get("FOVEAL_WATCH_SOURCE", "camera:0")
parser.add_argument("source", nargs="?", default=source, help="a file, a URL, or camera:0")
parser.add_argument("question", help="one whose answer is yes or no")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
arguments = parser.parse_args()

# Whichever way the model likes to spell them.
words = StructuredOutputsParams(regex=" ?([Yy]es|[Nn]o)")
params = SamplingParams(temperature=0, max_tokens=8, structured_outputs=words)
question, was_yes = f"{arguments.question} Answer yes or no.", False
with LLM(arguments.model) as llm:
    for seen in llm.watch(arguments.source, question, params, every=2, window=2, skip_unchanged=True):
        if seen.gap:
            print(f"{seen.end:g} s: the camera gave nothing for {seen.gap:.0f} s", flush=True)
        is_yes = seen.text.strip().lower() == "yes"
        if is_yes != was_yes:
            print(f"{seen.end:g} s: {'ALERT' if is_yes else 'all clear'}", flush=True)
        was_yes = is_yes
