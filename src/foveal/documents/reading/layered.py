"""Reads a page whose layer is sound. The model lays it out, and each word of the layer is placed once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from foveal.documents.page import ReadPage
from foveal.documents.reading.blocks import blocks_of, is_drawn, marker_of
from foveal.documents.reading.close_looks import TILE, read_parts
from foveal.documents.reading.formulas import Formula, read_formulas
from foveal.documents.reading.layout import lay_out
from foveal.documents.reading.leftovers import correct_kinds, leftover_regions, with_whole_formulas
from foveal.documents.reading.model import Model, Picture
from foveal.documents.reading.order import merged
from foveal.documents.reading.regions import Region, Sheet
from foveal.documents.reading.soundness import garbled_fonts
from foveal.documents.reading.spans import Typesetting, code_of, rows_of
from foveal.documents.reading.tables import table_of
from foveal.media.layer.words import UNKNOWN, Font, Line
from foveal.parsers.elements import Element, Span
from foveal.utils.boxes import Box

_COARSE_EDGE = 2 * TILE  # The layout is as good as at twice this size, and useless at half of it.
_LEAST_FIT = 0.6  # of the characters
_APART = ("page_header", "footnote", "page_footer")
_LEAST_MISSED = 40  # marks of ink, or about a line
_MOST_GARBLED = 0.3
_LEAST_PICTURE = 5  # times the size of the body's text, each way


async def read_layered(sheet: Sheet, model: Model, page: ReadPage) -> bool:
    """Fills the page in, unless the layer turns out to be garbled."""
    garbled = await garbled_fonts(sheet, model)
    if _length(sheet.lines, garbled) > _MOST_GARBLED * _length(sheet.lines):
        return False
    regions = await lay_out(sheet, model, Picture(sheet.layer.pixels, _COARSE_EDGE))
    if _fit(regions, sheet) < _LEAST_FIT:
        finer = await lay_out(sheet, model, Picture(sheet.layer.pixels))
        regions = max(regions, finer, key=lambda each: _fit(each, sheet))
        sheet.reset(regions)
    if _fit(regions, sheet) < _LEAST_FIT:
        page.problems.append("the model could not lay it out, so its order and its headings are in doubt")
    regions = await model.in_pool(partial(_completed, regions, sheet))
    await _Filler(sheet, model, page).fill(regions, garbled)
    return True


def _length(lines: Sequence[Line], fonts: set[Font] | None = None) -> int:
    return sum(len(word.text) for line in lines for word in line.words if fonts is None or word.font in fonts)


def _fit(regions: list[Region], sheet: Sheet) -> float:
    """The page's own spacing is enough for a table that is plain to see."""
    placed = {line for region in regions if region.tag for line in region.lines}
    placed.update(line for line in sheet.lines if any(table.holds_centre(line.box) for table in sheet.tables))
    return _length(list(placed)) / _length(sheet.lines)


def _completed(named: list[Region], sheet: Sheet) -> list[Region]:
    leftovers = leftover_regions(sheet)
    leftovers += [region for patch in sheet.patches if (region := _patch_region(patch, sheet))]
    correct_kinds(named + leftovers, sheet)
    return with_whole_formulas(_in_order(named, leftovers, sheet), sheet)


def _in_order(named: list[Region], leftovers: list[Region], sheet: Sheet) -> list[Region]:
    """The model loses its way on a coarse picture, so its order stands only where the file's is the same."""
    places = [
        min(line.order for line in region.lines) for region in named if _is_body(region) and region.lines
    ]
    is_confirmed = places == sorted(places) and len(places) > 3 * sum(map(_is_body, leftovers))
    kept = [region for region in named if _is_body(region)] if is_confirmed else []
    others = [region for region in named + leftovers if region not in kept]
    body = merged(kept, [each for each in others if each.kind not in _APART], _region_box, sheet.order_of)
    apart = {
        kind: merged([], [each for each in others if each.kind == kind], _region_box, sheet.order_of)
        for kind in _APART
    }
    # A footnote at the foot of a column would divide the paragraph that goes on in the next.
    return apart["page_header"] + body + apart["footnote"] + apart["page_footer"]


def _is_body(region: Region) -> bool:
    return region.kind not in (*_APART, "picture", "caption")


def _region_box(region: Region) -> Box:
    return region.box


def _patch_region(patch: Box, sheet: Sheet) -> Region | None:
    """For ink that has no words in the layer, and that the model did not name."""
    if any(patch.holds_centre(line.box) for line in sheet.lines):
        return None
    if patch.width > 4 * sheet.size and sheet.ink.is_print(patch):
        return Region("text", patch)
    return Region("picture", patch) if min(patch.width, patch.height) > _LEAST_PICTURE * sheet.size else None


class _Filler:
    """Makes elements of regions. Their boxes stay in pixels until the end."""

    def __init__(self, sheet: Sheet, model: Model, page: ReadPage) -> None:
        self._sheet, self._model, self._page = sheet, model, page
        self._setting = Typesetting(
            sheet.lines, sheet.rules, lambda word: model.count_tokens(f" {word}") == 1
        )
        self._formulas: dict[Region, Formula] = {}

    async def fill(self, regions: list[Region], garbled: set[Font]) -> None:
        sheet = self._sheet
        for region in regions:
            if region.kind == "formula" and region.lines:
                self._formulas[region] = Formula(region, sheet, self._setting)
        await read_formulas(list(self._formulas.values()), self._model)
        if any(formula.errors for formula in self._formulas.values()):
            self._name("a formula's letters and digits may differ from those that are printed")
        unknown = [region for region in regions if _needs_model(region, garbled)]
        elements = [
            each for region in regions if region not in unknown for each in await self._elements(region)
        ]
        if unknown:
            elements = merged(elements, await self._read(unknown), _box_of, sheet.order_of)
        if any(UNKNOWN in element.text for element in elements if element.kind != "picture"):
            self._name(f"the file does not tell what some of its characters are, so they stand as {UNKNOWN}")
        shares = 1 / sheet.width, 1 / sheet.height
        self._page.elements = [replace(each, box=_box_of(each).scaled(*shares)) for each in elements]

    async def _read(self, regions: list[Region]) -> list[Element]:
        """Words that the layer has given are left out of the picture, or they would come twice."""
        layer = self._sheet.layer
        pixels = layer.pixels.copy()
        for line in set(self._sheet.lines).difference(*(region.lines for region in regions)):
            pixels[line.box.slices] = layer.background[line.box.slices][..., None]
        look = await read_parts(self._model, pixels, [region.box for region in regions])
        self._page.loops += look.cuts
        # What the model is unsure of is mostly invented, so those parts are kept as pictures.
        read = (
            [element for element in look.elements if element.text or element.kind == "picture"]
            if look.is_sure
            else []
        )
        if any(element.text for element in read):
            self._name("the model read words that the text layer lacks, and may have misread them")
        found = []
        for element in read:
            box = element.box or regions[0].box
            region = max(regions, key=lambda each: each.box.shared_area(box))
            # A part alone on the paper does not show whether it is a heading or a header.
            is_plain = element.kind not in ("table", "picture", "formula", "code", "list_item")
            is_plain &= region.kind not in ("table", "picture", "formula", "code")
            found.append(replace(element, box=box, kind=region.kind if is_plain else element.kind))
        unread = [
            each for each in regions if not any(each.box.shared_area(_box_of(other)) for other in found)
        ]
        if any(region.lines or self._sheet.ink.count(region.box) >= _LEAST_MISSED for region in unread):
            self._name("some print has no text in the layer and was not read, so it is kept as a picture")
            self._page.is_incomplete = True
        return found + [Element("picture", region.box) for region in unread]

    async def _elements(self, region: Region) -> list[Element]:
        element = Element(region.kind, region.box, source="layer")
        lines = region.lines
        if not lines:
            return [element]
        element.font_size = round(
            max(lines, key=lambda line: len(line.text)).size / self._sheet.layer.pixels_per_point, 1
        )
        if element.kind == "table":
            return await self._table(element, lines)
        if element.kind == "formula":
            element.spans = [Span(self._formulas[region].latex, is_math=True)]
        elif element.kind == "code":
            element.spans, element.language = [Span(code_of(lines))], region.language
        elif element.kind == "picture":
            element.spans = self._setting.spans([line for row in rows_of(lines) for line in row])
        else:
            if element.kind in ("list_item", "checkbox"):
                element.marker, lines = _without_marker(lines)
            element.spans = self._setting.spans([each for line in lines if (each := _printed(line)).words])
        return [element]

    async def _table(self, element: Element, lines: list[Line]) -> list[Element]:
        table = await self._model.in_pool(partial(table_of, lines, self._sheet.rules, self._setting.spans))
        if not table.cells:
            blocks = self._sheet.in_order(blocks_of(lines, self._sheet.rules))
            return [
                each
                for block in blocks
                for each in await self._elements(Region("text", block.box, block.lines))
            ]
        if table.is_doubtful:
            self._name("a table's rows are not ruled, and where they part is in doubt")
        return [replace(element, cells=table.cells)]

    def _name(self, problem: str) -> None:
        if problem not in self._page.problems:
            self._page.problems.append(problem)


def _needs_model(region: Region, garbled: set[Font]) -> bool:
    if region.kind == "picture" or (region.kind == "formula" and region.lines):
        return False
    words = [word for line in region.lines for word in line.words if not word.font.is_math]
    unknown = sum(len(word.text) if word.font in garbled else word.text.count(UNKNOWN) for word in words)
    return not region.lines or unknown > max(2, 0.05 * _length(region.lines))


def _without_marker(lines: list[Line]) -> tuple[str, list[Line]]:
    marker, words, spelt = marker_of(lines[0]), list(lines[0].words), ""
    while len(spelt) < len(marker):
        spelt += words.pop(0).text
    return {"☐": "", "☒": "x"}.get(marker, marker), [replace(lines[0], words=words), *lines[1:]]


def _printed(line: Line) -> Line:
    return replace(line, words=[word for word in line.words if not is_drawn(word)])


def _box_of(element: Element) -> Box:
    assert element.box
    return element.box
