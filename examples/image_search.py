"""Finds pictures by words, in an index that `foveal run-batch --embed` has made.

    foveal run-batch -i photos/ -o index.jsonl --embed
    python examples/image_search.py index.jsonl "a dog on a beach" "une page de texte"

Run the first command again to take in new files.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from foveal import LLM

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("index", type=Path)
parser.add_argument("queries", nargs="+")
parser.add_argument("--model", help="by default, that which made the index")
arguments = parser.parse_args()
if not arguments.index.is_file():
    parser.error(f"{arguments.index} is no index. Make one: foveal run-batch -i FOLDER -o INDEX --embed")

names, vectors, model = [], [], None
with arguments.index.open("rb") as lines:
    for row in (json.loads(line) for line in lines if line.endswith(b"\n")):  # A job may still be writing.
        if data := (body := row["response"]["body"]).get("data"):
            names.append(row["custom_id"])
            vectors.append(np.array(data[0]["embedding"], np.float32))
            model = body["model"]
if not vectors:
    parser.error(f"{arguments.index} holds no vectors. Was it made with --embed?")

with LLM(arguments.model or model) as llm:
    asked = np.array([result.outputs.embedding for result in llm.embed(arguments.queries)], np.float32)
for query, scores in zip(arguments.queries, asked @ np.stack(vectors).T, strict=True):
    best = np.argsort(-scores)[:3]
    print(f"{query}:", ", ".join(f"{names[index]} ({scores[index]:.2f})" for index in best))
