"""Has the model read every word of a page, upright, and read again what it may have missed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foveal.documents.page import ReadPage
from foveal.documents.reading.close_looks import UNSURE, read_parts
from foveal.documents.reading.ink import Ink, grey_of
from foveal.documents.reading.model import Answer, Model, Picture
from foveal.documents.reading.order import merged, reading_order
from foveal.media.layer.words import Turn
from foveal.media.pixels import Pixels
from foveal.parsers.elements import Element, Kind
from foveal.utils.boxes import Box
from foveal.utils.words import share_within

_TRIAL_TOKENS, _OPENING_TOKENS = 128, 24
_LEAST_MISSED = 10  # marks of ink, or two or three words
_LINE = 0.012  # of the page's height


async def read_scan(
    pixels: Pixels, turns: Sequence[Turn], draft: str, model: Model, page: ReadPage
) -> Pixels:
    """Fills the page in, and gives it upright. The likeliest of the turns comes first."""
    turn, picture = await _upright(pixels, turns, draft, model)
    answer = await model.read(picture, model.prompt, model.max_tokens, draft)
    page.turn = (page.turn + turn) % 360  # type: ignore[assignment]
    page.height, page.width = picture.height, picture.width
    page.elements, page.loops = model.markup.elements(answer.text), answer.cuts
    if answer.problem:
        page.problems.append(answer.problem)
        page.is_incomplete = True
    if answer.confidence < UNSURE:
        page.problems.append("the model was unsure of its words, as it is with handwriting and poor scans")
    return picture.pixels


async def read_missed_ink(pixels: Pixels, model: Model, page: ReadPage) -> None:
    """For a page without a layer, print that lies in no element's box shows what the model passed over."""
    boxes = [
        element.box.scaled(page.width, page.height)
        for element in page.elements
        if _counts(element) and element.box
    ]
    is_boxed = all(element.box for element in page.elements if _counts(element))
    if not is_boxed or not (boxes or model.markup.has_boxes):
        if page.loops or not any(map(_counts, page.elements)):
            _name_missing(page, "nothing shows whether the model read all of it")
        return
    ink = await model.in_pool(lambda: Ink(grey_of(pixels)))
    missed = await model.in_pool(lambda: _missed(ink, boxes, page))
    if not boxes and not missed:
        page.elements = [Element("picture", Box(0, 0, 1, 1))]
        page.problems.append("the model found no text, so it is kept as a picture")
    if not missed:
        return
    look = await read_parts(model, pixels, missed)
    page.loops += look.cuts
    known = " ".join(element.text for element in page.elements)
    found = [each for each in look.elements if each.box and each.text and look.is_sure]
    unread = [box for box in missed if not any(each.box and each.box.shared_area(box) for each in found)]
    if unread:
        _name_missing(page, "the model left out part of the page")
    # A box that was a little off leaves ink beside it whose words have been read.
    new = [
        replace(each, box=each.box.scaled(1 / page.width, 1 / page.height), kind=_kind(each))
        for each in found
        if each.box and share_within(each.text, known) < 0.6
    ]
    elements = [element for element in page.elements if _counts(element)]
    page.elements = merged(elements, new, lambda each: each.box or Box(0, 0, 0, 0), _order)


async def _upright(pixels: Pixels, turns: Sequence[Turn], draft: str, model: Model) -> tuple[Turn, Picture]:
    """The start of an answer tells whether the model can read the page. The caches keep that work."""
    trials: list[tuple[float, Turn, Picture]] = []
    for turn in turns:
        picture = Picture(np.ascontiguousarray(np.rot90(pixels, turn // 90)))
        if len(turns) == 1:
            return turn, picture
        trials.append((_merit(await model.read(picture, model.prompt, _TRIAL_TOKENS, draft)), turn, picture))
        if trials[-1][0] > UNSURE:
            return turn, picture
    # Another turn must be clearly better, as some pages are hard to read either way up.
    usual = next((trial for trial in trials if trial[1] == 0), trials[0])
    best = max(trials, key=lambda trial: trial[0])
    return (best if best[0] > usual[0] / 2 else usual)[1:]


def _merit(answer: Answer) -> float:
    """The model soon grows sure of nonsense that it repeats, so its first words count on their own."""
    opening = replace(answer, logprobs=answer.logprobs[:_OPENING_TOKENS])
    return min(answer.confidence, opening.confidence) + 2 * UNSURE * bool(answer.cuts)


def _missed(ink: Ink, boxes: list[Box], page: ReadPage) -> list[Box]:
    inner = Box(0, 0, page.width, page.height).grown(-page.width / 40, -page.height / 60)
    return [
        box
        for box in ink.regions(box.grown(page.width / 100, 0) for box in boxes)
        if ink.count(box) >= _LEAST_MISSED
        and box.width > box.height / 4
        and inner.holds_centre(box)
        and ink.is_print(box)
    ]


def _counts(element: Element) -> bool:
    return bool(element.text.strip() or (element.kind == "picture" and element.box))


def _kind(element: Element) -> Kind:
    return "text" if element.kind in ("title", "heading") else element.kind


def _order(boxes: list[Box]) -> list[int]:
    return reading_order(boxes, _LINE)


def _name_missing(page: ReadPage, problem: str) -> None:
    if not page.is_incomplete:
        page.problems.append(problem)
    page.is_incomplete = True
