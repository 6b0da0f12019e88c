"""Ranks a folder's pictures by their likeness to some words.

    python examples/image_search.py photos/ "a dog" "a page of text"

The default model was not trained for retrieval, so both sides are asked to sum themselves up in one word,
and the states from which that word would come are compared.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import normalize

from foveal import LLM

REQUEST = "What is the main subject? Answer in one word."

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("queries", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
arguments = parser.parse_args()

paths = sorted(
    path for path in arguments.folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")
)
pictures = [[{"type": "image", "image": path, "detail": "low"}, REQUEST] for path in paths]
queries = [f"A picture shows {query}. {REQUEST}" for query in ("something", *arguments.queries)]
with LLM(arguments.model) as llm:
    results = llm.embed(
        [[{"role": "user", "content": content}] for content in (*pictures, *queries)],
        add_generation_prompt=True,
    )
vectors = torch.tensor([result.outputs.embedding for result in results])
seen, neutral, asked = vectors.split([len(paths), 1, len(arguments.queries)])
# What all pictures share, and what all queries share, would otherwise decide the ranking.
likeness = normalize(asked - neutral) @ normalize(seen - seen.mean(0)).T
for query, scores in zip(arguments.queries, likeness, strict=True):
    best = scores.argsort(descending=True)[:3]
    print(f"{query}:", ", ".join(f"{paths[index].name} ({scores[index]:.2f})" for index in best))
