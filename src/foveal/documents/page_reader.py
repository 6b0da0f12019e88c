"""Reads a page. The command, Python and the server all read with this."""

import time
from dataclasses import dataclass
from functools import partial

from foveal.documents.page import ReadPage
from foveal.documents.reading.ink import Ink, grey_of
from foveal.documents.reading.layered import read_layered
from foveal.documents.reading.mending import mend
from foveal.documents.reading.model import Model
from foveal.documents.reading.model import Reading as Reading
from foveal.documents.reading.regions import Sheet
from foveal.documents.reading.scans import read_missed_ink, read_scan
from foveal.documents.reading.soundness import is_text
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.media.image import open_image
from foveal.media.layer.words import Turn
from foveal.media.pixels import Pixels

_MARKS_A_WORD = 4
_FEWEST_SCANNED_WORDS = 100


@dataclass
class _Drawn:
    """All that is known of a page before the model sees it."""

    page: ReadPage
    pixels: Pixels
    doubts: tuple[str, ...]
    sheet: Sheet | None = None
    """If it shows words of a text layer."""
    is_scan: bool = True
    """Whether most of its print has no such words."""
    turns: tuple[Turn, ...] = (0,)
    draft: str = ""


class PageReader:
    def __init__(self, llm: AsyncLLM, reading: Reading, cache_salt: str | None = None) -> None:
        self._llm, self._model = llm, Model(llm, reading, cache_salt)
        # A prompt of the caller's own may ask for something other than the page's words.
        can_lay_out = reading.markup.has_boxes and reading.prompt == reading.markup.prompt
        self._uses_layer = can_lay_out and reading.text_source == "auto"

    async def read(self, source: object, number: int) -> ReadPage:
        """`source` is an image, or a page of a file. It raises what a request with that image would."""
        start = time.perf_counter()
        drawn = await self._llm.in_pool(partial(self._draw, source, number))
        page, sheet = drawn.page, drawn.sheet
        if sheet and self._uses_layer and not drawn.is_scan:
            if await read_layered(sheet, self._model, page):
                page.source = "layer"
            else:
                await self._read_by_model(drawn, None)
        elif page.source != "blank":
            await self._read_by_model(drawn, sheet)
        page.problems[:0] = drawn.doubts
        page.is_incomplete |= bool(drawn.doubts)
        page.seconds = time.perf_counter() - start
        return page

    async def _read_by_model(self, drawn: _Drawn, sheet: Sheet | None) -> None:
        page, turn = drawn.page, drawn.page.turn
        pixels = await read_scan(drawn.pixels, drawn.turns, drawn.draft, self._model, page)
        if not sheet or drawn.is_scan:
            await read_missed_ink(pixels, self._model, page)
        if sheet and page.turn == turn:
            is_sound = await self._model.in_pool(partial(mend, page, sheet, is_whole=not drawn.is_scan))
            if not is_sound and not drawn.is_scan:
                await read_missed_ink(pixels, self._model, page)

    def _draw(self, source: object, number: int) -> _Drawn:
        image = open_image(source, self._llm.info.access)
        layer = image.layer()
        pixels = layer.pixels if layer else image.decode()
        height, width = pixels.shape[:2]
        page = ReadPage(number, "model", width, height, layer.turn if layer else 0)
        drawn = _Drawn(page, pixels, image.doubts, draft=image.text_layer())
        if layer and is_text(layer.lines):
            drawn.sheet = sheet = Sheet(layer)
            words = sum(len(line.words) for line in layer.lines)
            marks = sum(sheet.ink.count(patch) for patch in sheet.patches if sheet.ink.is_print(patch))
            drawn.is_scan = marks > _MARKS_A_WORD * max(_FEWEST_SCANNED_WORDS, 5 * words)
        if drawn.is_scan:
            ink = Ink(grey_of(pixels))
            drawn.turns = tuple(ink.likely_turns())
            if ink.is_blank and not (layer and layer.lines):
                page.source = "blank"
        return drawn
