"""Compares one converted page with its answer."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.documents.content import Cell, Content
from benchmarks.documents.markdown import read_markdown
from benchmarks.documents.tables import Split, repeated_words, wrong_cells
from benchmarks.documents.words import Speller, words_of

_UNPRINTED_COMMAND = re.compile(r"\\(?!(?:sin|cos|tan|log|ln|exp|max|min|lim)\b)[a-zA-Z]+")


@dataclass(frozen=True, eq=False)
class Formula:
    """It equals nothing else, so it always falls among the differences between two pages."""

    latex: str


@dataclass
class Score:
    words: int
    invented: Counter[str]
    missing: Counter[str]
    missing_labels: int
    """Of the missing words, those that may belong to a picture."""
    body_words: int
    misplaced: int
    """The fewest words of the body that must move to restore the reading order."""
    cells: int
    wrong_cells: list[Cell]
    lost_formulas: int

    @property
    def has_error(self) -> bool:
        return any((self.invented, self.missing, self.misplaced, self.wrong_cells, self.lost_formulas))


def compare(answer: Content, markdown: str) -> Score:
    has_formulas = any(passage.kind == "formula" for passage in answer.passages)
    converted = read_markdown(markdown, has_formulas=has_formulas)
    split = Speller(passage.text for passage in answer.passages).words_of
    ours, theirs = _sequence(answer, words_of), _sequence(converted, split)
    cells = [cell for table in answer.tables for cell in table if words_of(cell.text)]

    invented = _counted(theirs) - _counted(ours) - repeated_words(cells, converted.tables, split)
    missing = _counted(ours) - _counted(theirs)
    empty_places = 0
    for tag, start, end, their_start, their_end in difflib.SequenceMatcher(
        None, ours, theirs, autojunk=False
    ).get_opcodes():
        # Either side may have as text what the other has as a formula.
        our_part, their_part = ours[start:end], theirs[their_start:their_end]
        invented -= _spelt_by_formulas(_counted(their_part) & invented, our_part)
        missing -= _spelt_by_formulas(_counted(our_part) & missing, their_part)
        empty_places += len(_formulas(our_part)) * (tag == "delete")

    body = _words_in(answer, "body")
    absent = Counter(body) & (_counted(ours) - _counted(theirs))
    return Score(
        words=_counted(ours).total(),
        invented=invented,
        missing=missing,
        missing_labels=(missing & Counter(_words_in(answer, "picture"))).total(),
        body_words=len(body),
        misplaced=max(0, len(body) - absent.total() - _longest_in_order(body, theirs)),
        cells=len(cells),
        wrong_cells=[cell for table in answer.tables for cell in wrong_cells(table, converted.tables, split)],
        # A formula that only moved also leaves its place empty.
        lost_formulas=min(empty_places, max(0, len(_formulas(ours)) - len(_formulas(theirs)))),
    )


def _sequence(content: Content, split: Split) -> list[str | Formula]:
    sequence: list[str | Formula] = []
    for passage in content.passages:
        sequence += [Formula(passage.text)] if passage.kind == "formula" else split(passage.text)
    return sequence


def _words_in(content: Content, kind: str) -> list[str]:
    return [word for passage in content.passages if passage.kind == kind for word in words_of(passage.text)]


def _counted(sequence: Sequence[str | Formula]) -> Counter[str]:
    return Counter(each for each in sequence if isinstance(each, str))


def _formulas(sequence: Sequence[str | Formula]) -> list[str]:
    return [each.latex for each in sequence if isinstance(each, Formula)]


def _spelt_by_formulas(words: Counter[str], part: Sequence[str | Formula]) -> Counter[str]:
    """Each Latin letter and digit of the formulas serves once. Greek and symbols hide behind commands."""
    spelt = Counter[str]()
    if formulas := _formulas(part):
        left = Counter(_UNPRINTED_COMMAND.sub("", " ".join(formulas)).lower())
        for word in words.elements():
            needed = Counter(re.findall(r"[a-z0-9]", word))
            if needed <= left:
                left -= needed
                spelt[word] += 1
    return spelt


def _longest_in_order(words: Sequence[str], others: Sequence[object]) -> int:
    """The length of the longest common subsequence, which difflib only approximates."""
    lengths = [0] * (len(others) + 1)
    for word in words:
        before, lengths = lengths, [0]
        for place, other in enumerate(others):
            lengths.append(before[place] + 1 if word == other else max(lengths[-1], before[place + 1]))
    return lengths[-1]
