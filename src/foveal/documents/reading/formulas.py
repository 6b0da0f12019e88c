"""Writes a displayed formula as LaTeX: from the layer if it is one plain line, and else by the model."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import product

from foveal.documents.reading.close_looks import TILE
from foveal.documents.reading.latex import FUNCTIONS
from foveal.documents.reading.model import Model, Picture
from foveal.documents.reading.regions import Region, Sheet
from foveal.documents.reading.spans import Typesetting, rows_of
from foveal.media.layer.words import UNKNOWN, Line
from foveal.parsers import doctags
from foveal.parsers.doctags_elements import aligned
from foveal.utils.boxes import around

_NUMBER = re.compile(r"\([A-Z]?[\d.]+[a-z]?\)")
_ENVIRONMENT = re.compile(r"\\(?:begin|end) ?\{[^{}]*\}(?: ?\{[ lcr|]*\})?")


class Formula:
    def __init__(self, region: Region, sheet: Sheet, setting: Typesetting) -> None:
        numbers = [line for line in region.lines if _NUMBER.fullmatch(line.text)]
        if len(numbers) > 1 or len(numbers) == len(region.lines):
            numbers = []
        lines = [line for line in region.lines if line not in numbers]
        rows, box = rows_of(lines), around(line.box for line in lines)
        self._ending = "".join(rf" \qquad {line.text}" for line in numbers)
        self._printed = _printed(lines)
        # The layer's own rows lose a formula's shape, which is better than losing a third of what it says.
        self._latex = r" \\ ".join(r" \quad ".join(map(setting.latex, row)) for row in rows)
        self.errors = 0 if len(rows) == 1 and _is_plain(rows[0], sheet) else 2 + self._printed.total() // 3
        """How many of its letters and digits differ from those that are printed."""
        self.pixels = sheet.layer.pixels[box.grown(0.4 * sheet.size, 0.25 * sheet.size).slices]
        self.most_tokens = 60 + 12 * sum(len(line.text) for line in lines)

    @property
    def latex(self) -> str:
        return aligned(self._latex) + self._ending

    def consider(self, latex: str) -> None:
        spelt = _spelt(latex)
        errors = (self._printed - spelt).total() + (spelt - self._printed).total()
        has_new_digit = any(map(str.isdigit, spelt - self._printed))
        braces = re.sub(r"\\.", "", latex)
        if errors < self.errors and not has_new_digit and braces.count("{") == braces.count("}"):
            self._latex, self.errors = latex.strip(), errors


async def read_formulas(formulas: Sequence[Formula], model: Model) -> None:
    """One tile is often enough, and the layer tells when it was not."""
    for formula, edge in product(formulas, (TILE, 2 * TILE)):
        if formula.errors:
            answer = await model.read(
                Picture(formula.pixels, edge), doctags.FORMULA_PROMPT, formula.most_tokens
            )
            formula.consider(" ".join(element.text for element in model.markup.elements(answer.text)))


def _is_plain(row: Sequence[Line], sheet: Sheet) -> bool:
    """The layer cannot tell what a bar, a root or a large bracket covers."""
    box = around(line.box for line in row)
    shades = sheet.layer.background[box.grown(0, 0.2 * sheet.size).slices]
    has_bar = shades.size and int(shades.max()) - int(shades.min()) > 60
    return not has_bar and not any(UNKNOWN in line.text for line in row)


def _printed(lines: Sequence[Line]) -> Counter[str]:
    text = unicodedata.normalize("NFKD", " ".join(line.text for line in lines))
    return Counter(re.findall("[a-zA-Z0-9]", text))


def _spelt(latex: str) -> Counter[str]:
    def printed(command: re.Match[str]) -> str:
        return (
            command[1] if FUNCTIONS.fullmatch(command[1]) else {"ell": "l", "hbar": "h"}.get(command[1], "")
        )

    return Counter(
        re.findall("[a-zA-Z0-9]", re.sub(r"\\(\\|[a-zA-Z]+)", printed, _ENVIRONMENT.sub("", latex)))
    )
