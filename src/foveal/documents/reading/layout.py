"""Has the model lay a page out. It writes each element's tag and box, and the layer supplies the text."""

import re

from foveal.documents.reading.model import Model, Picture
from foveal.documents.reading.regions import Region, Sheet
from foveal.errors import PromptTooLongError
from foveal.parsers import doctags
from foveal.parsers.doctags_elements import KINDS, LISTS, box_of
from foveal.utils.boxes import Box, around

_HEAD_TOKENS = 17  # A tag, and a box up to its last number.
_HEAD = re.compile(r"<(?P<tag>[a-z_0-9]+)>(?P<box>(?:<loc_\d+>){3}<loc_\d+)")
_STARTED = re.compile(r"(?:<[a-z_0-9]+>(?:<loc_\d+>){0,3}(?:<|<loc|<loc_|<loc_\d+)?|\n)$")
_LIST_TAG = re.compile(f"</?(?:{'|'.join(LISTS)})>\n?")
_LANGUAGE = re.compile(r"<_([^<>\s]+)_")
_MOST_MISSES = 3  # in a row
_CONTEXT = 40  # characters at each end of an element


async def lay_out(sheet: Sheet, model: Model, picture: Picture) -> list[Region]:
    """In the model's order. The lines that it passed over are still unread."""
    sheet.reset()
    found: list[Region] = []
    written, closing, misses = doctags.OPENING, "", 0
    while (sheet.unread or sheet.patches) and misses < _MOST_MISSES:
        try:
            text = await _next_head(model, picture, written)
            if closing and not _HEAD.search(text):  # It went on with the cells of a table.
                written, closing = written + closing, ""
                text = await _next_head(model, picture, written)
        except PromptTooLongError:
            if not found:
                raise
            break
        if not (head := _HEAD.search(text)):
            break
        tag, box = head["tag"], box_of(head["box"])
        assert box
        regions = sheet.take(KINDS.get(tag, "text"), box.scaled(sheet.width, sheet.height))
        if regions and regions[0].kind == "table":
            tag = "otsl"
        misses = 0 if regions else misses + 1
        if not regions:
            if not sheet.unread:
                break
            # It has lost its place, so it is set back on the next paragraph.
            tag, regions = "text", sheet.take("text", _next_box(sheet, found))
        for region in regions:
            region.tag = tag if not misses else ""
        found += regions
        if tag != "caption":
            written, closing = written + closing, ""
        written += "".join(_LIST_TAG.findall(text[: head.start()])) * (not misses)
        written += doctags.head(
            tag, around(region.box for region in regions).scaled(1 / sheet.width, 1 / sheet.height)
        )
        if regions[0].kind == "code":
            language = _LANGUAGE.match(await model.go_on(picture, doctags.PROMPT, written, 5))
            regions[0].language = language[1] if language and language[1] != "unknown" else ""
            written += f"<_{regions[0].language or 'unknown'}_>"
        written += _context(regions)
        if KINDS.get(tag) in ("picture", "table"):  # Its caption comes before its end.
            closing = f"</{tag}>\n"
        else:
            written, closing = f"{written}</{tag}>{closing or chr(10)}", ""
    return found


async def _next_head(model: Model, picture: Picture, written: str) -> str:
    text = await model.go_on(picture, doctags.PROMPT, written, _HEAD_TOKENS)
    if not _HEAD.search(text) and (started := _STARTED.search(text)) and "</doctag>" not in text:
        # Other tags came first, such as the end of a list.
        tokens = _HEAD_TOKENS + 1 - 4 * len(re.findall(r"loc_\d", started[0]))
        text += await model.go_on(picture, doctags.PROMPT, written + text, tokens)
    return text


def _next_box(sheet: Sheet, regions: list[Region]) -> Box:
    boxes = [block.box for block in sheet.unread]
    order = sheet.order_of([*boxes, *(region.box for region in regions[-1:])])
    later = order[order.index(len(boxes)) + 1 :] if regions else order
    return boxes[later[0] if later else order[0]]


def _context(regions: list[Region]) -> str:
    """The model needs only the ends of an element to keep its place, and each token costs time."""
    if regions[0].kind == "picture":
        return ""
    # No text of the page may spell a tag.
    text = " ".join(line.text for region in regions for line in region.lines).replace("<", "< ")
    if len(text) > 2 * _CONTEXT:
        text = f"{text[:_CONTEXT].rpartition(' ')[0]} {text[-_CONTEXT:].partition(' ')[2]}"
    return f"<fcel>{text}<nl>" if regions[0].kind == "table" else text
