"""Times decoding a page with no drafts, with drafts from the answer alone, and with the page's text layer.

python -m benchmarks.drafts PDF... [--keep FOLDER]

Each first page is drawn at 144 dpi and encoded once, and FOLDER keeps that work for another run. The three
ways take turns, and must give the same logprobs.
"""

import argparse
from pathlib import Path
from statistics import median

import pypdfium2
from safetensors.torch import load_file, save_file

from foveal import LLM, SamplingParams
from foveal.media.pages import pages_of
from foveal.media.sources import MediaAccess
from foveal.parsers import doctags

MODEL, QUESTION = "ibm-granite/granite-docling-258M", doctags.PROMPT


def encoded(llm, pdf, folder):
    kept = folder and folder / f"{pdf.stem}.safetensors"
    if kept and kept.exists():
        return load_file(kept)
    rows = llm.image_embeds(pypdfium2.PdfDocument(pdf)[0].render(scale=2).to_pil())
    if kept:
        save_file(rows, kept)
    return rows


def decode(llm, rows, prediction=None):
    """The seconds after the first token, the steps, and the answer."""
    content = [{"type": "image_embeds", "image_embeds": rows}, {"type": "text", "text": QUESTION}]
    params = SamplingParams(
        temperature=0, max_tokens=3000, logprobs=1, skip_special_tokens=False, prediction=prediction
    )
    (output,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    metrics, answer = output.metrics, output.outputs[0]
    steps = len(answer.token_ids) - metrics.num_accepted_draft_tokens
    return metrics.last_token_time - metrics.first_token_time, steps, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdfs", nargs="+", type=Path)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    drafting, plain = LLM(MODEL), LLM(MODEL, speculative_config={"num_speculative_tokens": 0})
    pages, times = [encoded(plain, pdf, arguments.keep) for pdf in arguments.pdfs], []
    for pdf, rows in zip(arguments.pdfs, pages, strict=True):
        layer = pages_of(pdf)[0].open(MediaAccess(any_local_file=True), (255, 255, 255)).text_layer()
        runs = decode(plain, rows), decode(drafting, rows), decode(drafting, rows, layer)
        seconds, steps, answers = zip(*runs, strict=True)
        if not answers[0] == answers[1] == answers[2]:
            raise SystemExit(f"{pdf}: the answers differ.")
        times.append(seconds)
        print(f"{pdf.name}: steps {steps}, seconds", *(f"{each:.1f}" for each in seconds), flush=True)
    for column, name in ((1, "From the answer alone"), (2, "With the text layer")):
        gains = [row[0] / row[column] for row in times]
        overall = sum(row[0] for row in times) / sum(row[column] for row in times)
        spread = f"median {median(gains):.2f}, {min(gains):.2f} to {max(gains):.2f}"
        print(f"{name}: {overall:.2f} times as fast ({spread}), with the same logprobs")


if __name__ == "__main__":
    main()
