"""Scores a file of questions about images, as ChartQA does.

    python benchmarks/questions.py FOLDER [--model MODEL] [--limit N] [--answers FILE]

FOLDER holds questions.jsonl (`id`, `image`, `question`, `answers`) and prompt.txt, in which {question}
stands for the question. If it has reference_answers.jsonl (`id`, `text`), agreement is counted too.
"""

import argparse
import json
from pathlib import Path

from foveal import LLM, SamplingParams


def as_number(text: str) -> float | None:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def is_right(answer: str, target: str) -> bool:
    """Numbers may be off by 5%. Texts must agree, apart from case."""
    answer, target = answer.strip(), target.strip()
    given, wanted = as_number(answer), as_number(target)
    if given is not None and wanted is not None:
        return abs(given - wanted) <= 0.05 * abs(wanted)
    return answer.lower() == target.lower()


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--answers", type=Path, help="also write each answer here")
    options = parser.parse_args()

    questions = read_lines(options.folder / "questions.jsonl")[: options.limit]
    prompt = (options.folder / "prompt.txt").read_text().strip()
    parts = [
        [
            {"type": "image", "image": options.folder / row["image"]},
            prompt.replace("{question}", row["question"]),
        ]
        for row in questions
    ]
    llm = LLM(options.model, quantization=options.quantization)
    outputs = llm.chat(
        [[{"role": "user", "content": each}] for each in parts], SamplingParams(temperature=0, max_tokens=32)
    )
    answers = {row["id"]: output.outputs[0].text for row, output in zip(questions, outputs, strict=True)}
    if options.answers:
        options.answers.write_text(
            "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in answers.items())
        )

    right = sum(any(is_right(answers[row["id"]], target) for target in row["answers"]) for row in questions)
    print(f"right: {right} of {len(questions)} ({right / len(questions):.1%})")
    if (recorded := options.folder / "reference_answers.jsonl").is_file():
        same = [answers[row["id"]] == row["text"] for row in read_lines(recorded) if row["id"] in answers]
        print(f"the reference's answer: {sum(same)} of {len(same)}")


if __name__ == "__main__":
    main()
