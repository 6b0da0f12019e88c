"""Checks what a model read against the page's visible words, and adds the paragraphs that it left out."""

import re
from collections import Counter

from foveal.documents.page import ReadPage
from foveal.documents.reading.regions import Sheet
from foveal.documents.reading.soundness import is_recoded
from foveal.parsers.elements import Element, Span
from foveal.utils.words import missing_passages, share_within, words

_FEWEST_WORDS = 3  # A single word that differs was misread, and a run of them was left out.
_MOST_UNKNOWN = 0.05  # of the words
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def mend(page: ReadPage, sheet: Sheet, *, is_whole: bool) -> bool:
    """False if the layer is garbled. `is_whole` says that the page has no print but the layer's."""
    read = " ".join(element.text for element in page.elements)
    printed = " ".join(line.text for block in sheet.blocks for line in block.lines)
    if is_recoded(read[:2000], printed[:2000]):
        return False
    if _add_missing(page, sheet, read):
        page.problems.append("the model left out part of the page, which was added from the text layer")
    page.is_incomplete &= not is_whole
    prose = " ".join(span.text for each in page.elements for span in _spans(each) if not span.is_math)
    known = set(words(printed)) | set(words(printed.replace("- ", "")))
    unknown = [word for word in words(prose) if word not in known]
    numbers = Counter(_NUMBER.findall(prose)).keys() - {*_NUMBER.findall(printed), *known}
    if is_whole and (numbers or len(unknown) > max(_FEWEST_WORDS, _MOST_UNKNOWN * len(words(prose)))):
        page.problems.append("the model wrote words or numbers that the text layer does not have")
    return True


def _add_missing(page: ReadPage, sheet: Sheet, read: str) -> bool:
    """A passage goes after the element that holds its own paragraph, or else the one before that."""
    pictures = [
        each.box.scaled(sheet.width, sheet.height)
        for each in page.elements
        if each.kind in ("picture", "formula") and each.box
    ]
    blocks = [block for block in sheet.blocks if not any(box.holds_centre(block.box) for box in pictures)]
    texts = [" ".join(line.text for line in block.lines).replace("- ", "") for block in blocks]
    place, has_added = 0, False
    for text, passage in zip(texts, missing_passages(read, texts), strict=True):
        shares = [share_within(text, element.text) for element in page.elements]
        if max(shares, default=0) > 0.3:
            place = shares.index(max(shares)) + 1
        if passage:
            page.elements.insert(place, Element("text", spans=[Span(passage)], source="layer"))
            place, has_added = place + 1, True
    return has_added


def _spans(element: Element) -> list[Span]:
    return [*element.spans, *(span for cell in element.cells for span in (*cell.spans, Span(" ")))]
