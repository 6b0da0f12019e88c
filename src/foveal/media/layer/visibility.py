"""Tells which glyphs a page shows, by drawing it again without them.

That covers every way to hide text: a bar over it, the colour of the paper, a clip, or a scan's OCR layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageChops
import pypdfium2
from numpy.typing import NDArray
from pypdfium2 import raw

from foveal.media.layer.glyphs import Glyph, address_of
from foveal.media.layer.words import Grey
from foveal.media.pixels import Pixels

_LEAST_CONTRAST = 20  # of 255
_LEAST_SIZE = 4  # In pixels. Smaller text is a smear.
_MOST_GROUPS = 4


def shown_glyphs(
    page: pypdfium2.PdfPage, glyphs: list[Glyph], pixels: Pixels, draw: Callable[[], Pixels]
) -> tuple[list[Glyph], Grey]:
    """Those that show, and the page without its text."""
    whole = PIL.Image.fromarray(pixels)
    runs = {
        address_of(run.raw): run.raw
        for run in (page.get_objects([raw.FPDF_PAGEOBJ_TEXT], max_depth=64) if glyphs else ())
    }

    def without(addresses: Iterable[int]) -> PIL.Image.Image:
        hidden = [runs[address] for address in addresses if address in runs]
        _switch(hidden, is_on=False)
        try:
            return PIL.Image.fromarray(draw())
        finally:
            _switch(hidden, is_on=True)

    glyphs = [glyph for glyph in glyphs if glyph.run in runs]
    drawn = [glyph for glyph in glyphs if raw.FPDFTextObj_GetTextRenderMode(runs[glyph.run]) % 4 != 3]
    if not drawn:
        return [], np.asarray(whole.convert("L"))
    background = without(runs)
    first, *others = _groups(drawn, pixels.shape[:2])
    rest = {glyph.run for group in others for glyph in group}
    shown: set[Glyph] = set()
    for group in (first, *others):
        # pdfium lists no glyphs for a run that repeats another, so the first group takes those along.
        hidden = runs.keys() - rest if group is first else {glyph.run for glyph in group}
        picture = without(hidden) if others else background
        changed = np.asarray(PIL.ImageChops.difference(whole, picture).convert("L")) > _LEAST_CONTRAST
        shown.update(glyph for glyph in group if _is_shown(glyph, changed))
    kept, space = [], ""
    for glyph in glyphs:
        if glyph in shown:
            glyph.space_before = space or glyph.space_before
            kept.append(glyph)
        space = "" if glyph in shown else "guessed"
    return kept, np.asarray(background.convert("L"))


def _switch(runs: list[Any], *, is_on: bool) -> None:
    for run in runs:
        raw.FPDFPageObj_SetIsActive(run, is_on)


def _groups(glyphs: list[Glyph], shape: tuple[int, ...]) -> list[list[Glyph]]:
    """Runs that overlap go in different groups, or words typed over a bar would vouch for those under it."""
    by_run = defaultdict(list)
    for glyph in glyphs:
        by_run[glyph.run].append(glyph)
    taken = np.zeros(shape, np.uint8)  # It has a bit for each group.
    groups: dict[int, list[Glyph]] = defaultdict(list)
    for run in by_run.values():
        cores = [glyph.ink.grown(-glyph.ink.width / 4, -glyph.ink.height / 4).slices for glyph in run]
        used = 0
        for core in cores:
            used |= int(np.bitwise_or.reduce(taken[core], axis=None))
        group = next((each for each in range(_MOST_GROUPS) if not used >> each & 1), _MOST_GROUPS - 1)
        for glyph in run:
            taken[glyph.ink.slices] |= 1 << group
        groups[group] += run
    return list(groups.values())


def _is_shown(glyph: Glyph, changed: NDArray[np.bool_]) -> bool:
    """The tip of a letter that stands out over a bar does not show the letter."""
    # A neighbour's ink may reach into the sides of the box.
    margin = glyph.ink.width / 5 if glyph.ink.width > 6 else 0
    if glyph.size < _LEAST_SIZE or not changed[glyph.ink.grown(-margin, 0).slices].any():
        return False
    rows = np.flatnonzero(changed[glyph.ink.grown(-margin / 3, 0).slices].any(axis=1))
    return not glyph.text.isalnum() or rows[-1] - rows[0] + 1 >= min(glyph.ink.height / 2, glyph.size / 3)
