"""A page of a document to convert: the first of a PDF that is given, or of one that is made here."""

import io
import textwrap
from pathlib import Path

import PIL.Image

_TITLE = "Keeping a small weather station"
_PARAGRAPHS = (
    "A station needs open ground. Trees and walls shelter the gauge from rain and warm the air at night, so "
    "the instruments should stand at least twice as far from an obstacle as that obstacle is high.",
    "The thermometer hangs in a white, slatted screen about 1.5 metres above short grass. Its door faces "
    "away from the midday sun. Read it at the same hour each morning, and then reset the markers.",
    "Rain is caught in a funnel and measured in a narrow glass. Snow is melted indoors first. A trace that "
    "is too little to measure still belongs in the log, because it tells a dry day from a damp one.",
    "Pressure changes slowly, and its trend says more than any single value. A fall of 6 hectopascals within "
    "three hours usually brings strong wind, while a steady rise promises clearer skies.",
    "Cloud is estimated in eighths of the sky. Beginners tend to count too much near the horizon, where gaps "
    "are hidden, so it helps to judge each quarter separately and add the results.",
    "Every month, compare the totals with those of a neighbour. Differences that persist point to a leaking "
    "joint, a tilted post or a hedge that has grown. Note each repair beside its date.",
    "Records become valuable with age. Write in ink, never erase, and strike a mistake through so that it "
    "stays legible. Keep a second copy in another building, and check once a year that it can be opened.",
)
_OBJECTS = (
    "<</Type /Catalog /Pages 2 0 R>>",
    "<</Type /Pages /Kids [3 0 R] /Count 1>>",
    "<</Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 5 0 R /Resources<</Font<</F 4 0 R>>>>>>",
    "<</Type /Font /Subtype /Type1 /BaseFont /Helvetica>>",
)


def drawn_pdf() -> bytes:
    lines = [line for paragraph in _PARAGRAPHS for line in ("", *textwrap.wrap(paragraph, 80))]
    text = f"BT 72 710 Td /F 18 Tf ({_TITLE}) Tj /F 12 Tf 17 TL " + " ".join(f"({line}) '" for line in lines)
    objects = [*_OBJECTS, f"<</Length {len(text) + 3}>> stream\n{text} ET\nendstream"]
    body = "".join(f"{number} 0 obj {each} endobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R>>\n".encode()


def as_picture(pdf: Path, mark: int) -> bytes:
    """The first page as foveal draws it, for other engines. `mark`, in one pixel, defeats their caches."""
    from foveal.media.pages import Page  # loads pdfium, which no other workload needs
    from foveal.media.pixels import WHITE
    from foveal.media.sources import MediaAccess

    pixels, file = Page(pdf, 1).open(MediaAccess(any_local_file=True), WHITE).decode(), io.BytesIO()
    pixels[0, 0] = list(mark.to_bytes(3))
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
