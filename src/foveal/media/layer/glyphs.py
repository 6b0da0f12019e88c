"""Asks pdfium for each glyph of a page, and for what its font and its links say of it."""

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import pypdfium2
from pypdfium2 import raw

from foveal.media.layer.words import UNKNOWN, Font
from foveal.utils.boxes import Box

_BOLD = re.compile(
    r"bold|black|heavy|demi|-medi|cmb(x|\d)|cmssbx|sf[bs]x|cmmib|[-,.](bd?|bi)$", re.IGNORECASE
)
_ITALIC = re.compile(r"ital|obli|cm(bx)?(ti|sl)|sf(ti|sl|bi)|[-,.](bold)?(it?|bi)$", re.IGNORECASE)
_FIXED = re.compile(r"mono(?!type)|cour|consol|menlo|typewriter|cmtt|sftt|nimbusmon", re.IGNORECASE)
_MATH = re.compile(
    r"math|cmmi|cmb?sy|cmex|ms[ab]m|euf[mb]|eusm|rsfs|[tp]x(mi|sy|ex)|mt(mi|sy|ex)", re.IGNORECASE
)
_SYMBOLS = re.compile(r"symbol|dings|dingbat|awesome|icons", re.IGNORECASE)
_DINGBATS = re.compile(r"dings|dingbat", re.IGNORECASE)
_EXTENSION = re.compile(r"cmex|extension", re.IGNORECASE)
_ITALIC_FLAG = 1 << 6
_HYPHEN_AT_END = "\x02\ufffe\xad"
_FINE = 2**20  # pdfium maps a point to whole pixels, so it is asked about a page that is this large.
# TeX's font of large signs often has no map to Unicode, but its codes are the same everywhere.
_LARGE_SIGNS = {
    **dict(zip(range(16), "()[]⌊⌋⌈⌉{}⟨⟩|‖/\\", strict=True)),
    **dict(zip(range(16, 22), "()()[]", strict=True)),
    **dict(zip(map(ord, "PXQYRZS[T\\LMNOhinopqbe"), "∑∑∏∏∫∫⋃⋃⋂⋂⨁⨁⨂⨂[]{}√√ˆ˜", strict=True)),  # noqa: RUF001
}
# Word processors draw these signs from the private area of a symbol font.
_PRIVATE_SIGNS = {0xF0B0: "°", 0xF0B1: "±", 0xF0A3: "≤", 0xF0B3: "≥", 0xF02D: "-", 0xF02B: "+", 0xF03D: "="}
# Wingdings and Wingdings 2 have pictures in the places of letters.
_DINGS = {
    (is_second, code): sign
    for is_second, sign, codes in (
        (False, "☐", b"opqr\xa8"),
        (False, "☒", b"x\xfd\xfe"),
        (False, "✓", b"\xfc"),
        (False, "✗", b"\xfb"),
        (False, "→", b"\xe0\xe8"),
        (True, "☐", b"*\xa3"),
        (True, "☒", b"QRST"),
        (True, "✓", b"P"),
        (True, "✗", b"O"),
    )
    for code in codes
}
_PRIVATE_GREEK = dict(
    zip("abcdefghiklmnpqrstuwxyzDFGLPQSWXY", "αβχδεφγηικλμνπθρστυωξψζΔΦΓΛΠΘΣΩΞΨ", strict=True)
)


@dataclass(eq=False)
class Glyph:
    text: str
    """One character, or several for a ligature."""
    ink: Box
    cell: Box
    """It is as wide as the glyph's advance."""
    origin: tuple[float, float]
    angle: int
    """Of its baseline on the drawn page, in degrees clockwise."""
    size: float
    font: Font
    run: int
    """The address of the text object that draws it."""
    space_before: str = ""
    """It is "printed" for a space in the file, and "guessed" for one that pdfium adds."""
    link: str | None = None


class Projection:
    """From the file's coordinates to the pixels of the drawn page, which may be cropped and rotated."""

    def __init__(self, page: pypdfium2.PdfPage, width: float, height: float) -> None:
        left, bottom, right, top = page.get_bbox()
        view = pypdfium2.PdfPosConv(page, (0, 0, _FINE, _FINE, 0))
        corners = [view.to_bitmap(*corner) for corner in ((left, bottom), (right, bottom), (left, top))]
        (x, y), across, up = ((x * width / _FINE, y * height / _FINE) for x, y in corners)
        a, b = (across[0] - x) / (right - left), (across[1] - y) / (right - left)
        c, d = (up[0] - x) / (top - bottom), (up[1] - y) / (top - bottom)
        self.matrix = pypdfium2.PdfMatrix(a, b, c, d, x - a * left - c * bottom, y - b * left - d * bottom)
        self.scale = math.hypot(a, b)

    def box(self, left: float, bottom: float, right: float, top: float) -> Box:
        x0, y0 = self.matrix.on_point(left, bottom)
        x1, y1 = self.matrix.on_point(right, top)
        return Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))


def address_of(handle: object) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def glyphs_of(page: pypdfium2.PdfPage, text: pypdfium2.PdfTextPage, projection: Projection) -> list[Glyph]:
    glyphs: list[Glyph] = []
    styles: dict[int, tuple[Font, float, int]] = {}
    x, y = ctypes.c_double(), ctypes.c_double()
    space = ""
    for index in range(text.count_chars()):
        if raw.FPDFText_IsGenerated(text, index) == 1:
            space = space or "guessed"
            continue
        run = address_of(raw.FPDFText_GetTextObject(text, index))
        if run not in styles:
            styles[run] = _style(text, index, projection)
        font, size, angle = styles[run]
        character = _character(text, index, font)
        if character.isspace():
            space = "printed"
            continue
        raw.FPDFText_GetCharOrigin(text, index, x, y)
        origin = projection.matrix.on_point(x.value, y.value)
        ink = projection.box(*text.get_charbox(index))
        if glyphs and not space and (glyphs[-1].origin, glyphs[-1].ink, glyphs[-1].run) == (origin, ink, run):
            glyphs[-1].text += character
            continue
        cell = projection.box(*text.get_charbox(index, loose=True))
        glyphs.append(Glyph(character, ink, cell, origin, angle, size, font, run, space))
        space = ""
    _mend_sizes(glyphs)
    for box, address in _links(page, projection):
        for glyph in glyphs:
            if box.holds_centre(glyph.ink):
                glyph.link = address
    return glyphs


def _character(text: pypdfium2.PdfTextPage, index: int, font: Font) -> str:
    code = raw.FPDFText_GetUnicode(text, index)
    is_unmapped = raw.FPDFText_HasUnicodeMapError(text, index) == 1
    if (is_unmapped or code < 32) and _EXTENSION.search(font.name):
        return _LARGE_SIGNS.get(code, UNKNOWN)
    if code > 0x10FFFF:
        return UNKNOWN
    character = chr(code)
    if character in _HYPHEN_AT_END and (code != 2 or raw.FPDFText_IsHyphen(text, index) == 1):
        return "-"
    category = unicodedata.category(character)
    if _DINGBATS.search(font.name) and not character.isspace() and (code < 256 or category == "Co"):
        return _DINGS.get(("2" in font.name, code & 0xFF), "•")
    if category == "Co" and _SYMBOLS.search(font.name):
        greek = _PRIVATE_GREEK.get(chr(code & 0xFF)) if "symbol" in font.name.lower() else None
        return _PRIVATE_SIGNS.get(code) or greek or "•"
    # A glyph without a map gives its code, which is right for the letters of most old fonts.
    is_unknown = category in ("Co", "Cn") or (category == "Cc" and (is_unmapped or not character.isspace()))
    if is_unknown:
        return "•" if _SYMBOLS.search(font.name) else UNKNOWN
    return character


def _style(text: pypdfium2.PdfTextPage, index: int, projection: Projection) -> tuple[Font, float, int]:
    buffer, flags = ctypes.create_string_buffer(256), ctypes.c_int()
    raw.FPDFText_GetFontInfo(text, index, buffer, len(buffer), flags)
    name = buffer.value.decode(errors="replace").rpartition("+")[2]
    font = Font(
        name,
        is_bold=bool(_BOLD.search(name)),
        is_italic=bool(_ITALIC.search(name) or flags.value & _ITALIC_FLAG),
        is_fixed=bool(_FIXED.search(name)),
        is_math=bool(_MATH.search(name)),
    )
    stored = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text, index, stored)
    a, b, c, d, _, _ = pypdfium2.PdfMatrix.from_raw(stored).multiply(projection.matrix).get()
    points = raw.FPDFText_GetFontSize(text, index)
    size = abs(points * (a * d - b * c)) / (math.hypot(a, b) or 1)
    angle = math.degrees(math.atan2(b * points, a * points))
    return font, size, 5 * round(angle / 5) % 360


def _mend_sizes(glyphs: list[Glyph]) -> None:
    """A Type 3 font has a scale of its own, so its stated size may be far from that of its letters."""
    by_size = defaultdict(list)
    for glyph in glyphs:
        if not glyph.font.name or glyph.size < 3:
            by_size[glyph.font, round(glyph.size, 2)].append(glyph)
    for (_, size), alike in by_size.items():
        shown = median(max(glyph.ink.height, glyph.ink.width) for glyph in alike) / 0.55
        if not shown / 2 < size < shown * 2.5:
            for glyph in alike:
                glyph.size = shown


def _links(page: pypdfium2.PdfPage, projection: Projection) -> Iterator[tuple[Box, str]]:
    position, link, rect = ctypes.c_int(), raw.FPDF_LINK(), raw.FS_RECTF()
    while raw.FPDFLink_Enumerate(page, position, link):
        action = raw.FPDFLink_GetAction(link)
        if action and raw.FPDFAction_GetType(action) == raw.PDFACTION_URI:
            buffer = ctypes.create_string_buffer(raw.FPDFAction_GetURIPath(page.pdf, action, None, 0))
            raw.FPDFAction_GetURIPath(page.pdf, action, buffer, len(buffer))
            raw.FPDFLink_GetAnnotRect(link, rect)
            box = projection.box(rect.left, rect.bottom, rect.right, rect.top)
            yield box, buffer.value.decode(errors="replace")
