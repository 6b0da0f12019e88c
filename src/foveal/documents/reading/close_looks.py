"""Has the model read parts of a page at full resolution, alone on white paper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from foveal.documents.reading.model import Model, Picture
from foveal.media.pixels import Pixels
from foveal.parsers import doctags
from foveal.parsers.elements import Element
from foveal.utils.boxes import Box, around

TILE = 512  # pixels
_MARGIN = 6
_GAP = 40
_MOST_SHRINKING = 1.4
_MOST_TILES = 4  # a side
_TOKENS_A_TILE = 600
UNSURE = -0.35  # as a mean logprob


@dataclass
class Look:
    elements: list[Element] = field(default_factory=list)
    """Their boxes are in pixels of the page."""
    is_sure: bool = True
    cuts: int = 0


class PasteUp:
    """Parts of a page, one below the other on a sheet of their own, which the model reads in turn."""

    def __init__(self, parts: Sequence[Pixels], model: Model) -> None:
        tops = list(accumulate((len(part) + _GAP for part in parts), initial=_GAP))
        paper, edge = _paper(max(part.shape[1] for part in parts) + 2 * _GAP, tops[-1])
        self._boxes = [
            Box(_GAP, top, _GAP + part.shape[1], top + len(part))
            for part, top in zip(parts, tops, strict=False)
        ]
        for part, top in zip(parts, tops, strict=False):
            paper[top : top + len(part), _GAP : _GAP + part.shape[1]] = part
        self._model, self._picture, self._written = model, Picture(paper, edge), doctags.OPENING

    async def read_next(self, tag: str, limit: int, draft: str = "") -> str:
        box = self._boxes.pop(0).scaled(1 / self._picture.width, 1 / self._picture.height)
        self._written += doctags.head(tag, box)
        text = await self._model.go_on(
            self._picture, doctags.PROMPT, self._written, limit, draft, f"</{tag}>"
        )
        self._written += f"{text}</{tag}>\n"
        return text


def _paper(width: float, height: float) -> tuple[Pixels, int]:
    """White paper of at least that size, and the edge at which the model is to see it.

    It is of whole tiles, or it would be stretched, and of at least two, as the model invents text for one.
    """
    longest = max(width, height)
    count = min(max(2, math.ceil(longest / (_MOST_SHRINKING * TILE))), _MOST_TILES)
    side = max(TILE, math.ceil(longest / count))
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    if max(rows, columns) < count:
        columns = count
    return np.full((rows * side, columns * side, 3), 255, np.uint8), count * TILE


def _cut_out(pixels: Pixels, boxes: Sequence[Box]) -> tuple[Picture, Box]:
    """A picture of those parts alone, each in its place, and the area of the page that it covers."""
    whole = around(boxes).grown(_GAP, _GAP)
    paper, edge = _paper(whole.width, whole.height)
    left, top = int(whole.left), int(whole.top)
    for box in boxes:
        rows, columns = box.grown(_MARGIN, _MARGIN).slices
        part = pixels[rows, columns]
        place = paper[rows.start - top :, columns.start - left :]
        place[: len(part), : part.shape[1]] = part
    return Picture(paper, edge), Box(left, top, left + paper.shape[1], top + len(paper))


async def read_parts(model: Model, pixels: Pixels, boxes: Sequence[Box]) -> Look:
    picture, area = _cut_out(pixels, boxes)
    tiles = math.ceil(picture.width * picture.height / TILE**2)
    answer = await model.read(picture, model.prompt, _TOKENS_A_TILE * tiles)
    elements: list[Element] = []
    for each in model.markup.elements(answer.text):
        box = each.box.scaled(area.width, area.height).moved(area.left, area.top) if each.box else None
        # The model tends to fill the empty paper, with inventions or with the same words again.
        is_printed = not box or sum(box.shared_area(part) for part in boxes) > box.area / 3
        if is_printed and not (elements and each.text and each.text == elements[-1].text):
            elements.append(replace(each, box=box))
    return Look(elements, not answer.problem and not answer.cuts and answer.confidence > UNSURE, answer.cuts)
