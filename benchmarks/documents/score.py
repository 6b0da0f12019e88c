"""Scores the Markdown in OUTPUT, NAME.md and NAME.scan.md, against the answers in CORPUS.

Words are compared outside formulas, without regard to case, punctuation, markup or hyphenation. A number
keeps its sign and its separators, and a misread word is both invented and missing. "Numbers" are those of the
words that have digits. "Order" is the share of the body's words that need not move. A formula is lost if
nothing stands in its place; its LaTeX is not judged. tables.py defines when a cell is right.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from benchmarks.documents.compare import Score, compare
from benchmarks.documents.content import Content
from benchmarks.documents.words import is_number

Report = Mapping[str, Mapping[str, Any]]

_KINDS = {"printed": "", "scans": ".scan"}
_HEADINGS = ("words", "invented", "numbers", "missing", "numbers", "cells right", "order", "formulas lost")


def read_report(path: Path) -> Report:
    lines = map(json.loads, path.read_text("utf-8").splitlines())
    return {Path(line["file"]).stem: line for line in lines}


def row(name: str, scores: Sequence[Score], note: str = "") -> str:
    invented = [word for score in scores for word in score.invented.elements()]
    missing = [word for score in scores for word in score.missing.elements()]
    cells = sum(score.cells for score in scores)
    right = cells - sum(len(score.wrong_cells) for score in scores)
    order = 1 - sum(score.misplaced for score in scores) / sum(score.body_words for score in scores)
    figures = (
        sum(score.words for score in scores),
        len(invented),
        sum(map(is_number, invented)),
        len(missing),
        sum(map(is_number, missing)),
        f"{right}/{cells}" if cells else "",
        f"{order:.1%}",
        sum(score.lost_formulas for score in scores) or "",
    )
    return _aligned(name, figures, note)


def _aligned(name: str, figures: Sequence[object], note: str = "") -> str:
    cells = (str(each).rjust(len(heading) + 2) for each, heading in zip(figures, _HEADINGS, strict=True))
    return f"{name:24}{''.join(cells)}  {note}".rstrip()


def differences(score: Score, problems: Sequence[str]) -> list[str]:
    lines = [
        f"{label}: {_listed(words)}" for label in ("invented", "missing") if (words := getattr(score, label))
    ]
    lines += [f"row {cell.row + 1}, column {cell.column + 1}: {cell.text}" for cell in score.wrong_cells]
    lines += [f"words out of order: {score.misplaced}"] if score.misplaced else []
    return lines + [f"named: {problem}" for problem in problems]


def _listed(words: Counter[str]) -> str:
    return "  ".join(word if count == 1 else f"{word}*{count}" for word, count in words.items())


def totals(scores: Mapping[str, Score], report: Report) -> list[str]:
    pages = scores.values()
    words = sum(score.words for score in pages)
    invented = sum(score.invented.total() for score in pages)
    missing = sum(score.missing.total() for score in pages)
    labels = sum(score.missing_labels for score in pages)
    lines = [
        f"Words invented: {invented / words:.2%}. Missing: {missing / words:.2%}, with {labels} in pictures."
    ]
    if cells := sum(score.cells for score in pages):
        lines.append(f"Cells right: {1 - sum(len(score.wrong_cells) for score in pages) / cells:.1%}.")
    wrong = {name for name, score in scores.items() if score.has_error}
    lines.append(f"Pages with an error: {len(wrong)} of {len(scores)}.")
    if report:
        named = {name for name in scores if report.get(name, {}).get("problems")}
        seconds = sum(report[name]["seconds"] for name in scores if name in report)
        lines.append(
            f"Named: {len(named & wrong)} of the {len(wrong)} with an error, and {len(named - wrong)} of the "
            f"{len(scores) - len(wrong)} without. Seconds: {seconds:.1f}."
        )
    return lines


def _note(line: Mapping[str, Any] | None) -> str:
    return f"{line['source']}, {line['seconds']:.1f} s{', named' if line['problems'] else ''}" if line else ""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--report", type=Path, help="the file that `foveal convert --report` wrote")
    parser.add_argument("--verbose", action="store_true", help="show the differing words and cells")
    arguments = parser.parse_args(argv)
    report = read_report(arguments.report) if arguments.report else {}
    answers = {
        path.stem: TypeAdapter(Content).validate_json(path.read_bytes())
        for path in sorted(arguments.corpus.glob("*.json"))
    }

    lines = []
    for kind, suffix in _KINDS.items():
        scores = {}
        for stem, answer in answers.items():
            file = arguments.output / f"{stem}{suffix}.md"
            if file.exists() or file.stem in report:  # a page that failed may have no file
                scores[file.stem] = compare(answer, file.read_text("utf-8") if file.exists() else "")
        if not scores:
            continue
        lines += ["", _aligned(f"{len(scores)} of {len(answers)} {kind}", _HEADINGS)]
        for name, score in scores.items():
            lines.append(row(name, [score], _note(report.get(name))))
            if arguments.verbose:
                problems = report.get(name, {}).get("problems", [])
                lines += [f"    {line}" for line in differences(score, problems)]
        lines += [row("total", list(scores.values())), *totals(scores, report)]
    if not lines:
        parser.error(f"No Markdown file in {arguments.output} has an answer in {arguments.corpus}.")
    print("\n".join(lines[1:]))


if __name__ == "__main__":
    main()
