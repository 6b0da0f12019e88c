"""The formats of the document models that have no family of their own, by their `model_type`."""

from dataclasses import dataclass

from foveal.parsers import doclang
from foveal.parsers.doctags_elements import cells_of
from foveal.parsers.elements import Element
from foveal.parsers.markup import CELL_TAGS, Markdown


@dataclass(frozen=True)
class DocLang(Markdown):
    prompt: str = doclang.OPENING
    keeps_tags: bool = True
    prompt_tokens: tuple[str, ...] = (doclang.OPENING, *doclang.TASKS)

    def ways_on(self, text: str) -> list[str]:
        closings = [f"</{name}>" for name in reversed(doclang.open_elements(text))]
        ways = ["".join(closings[:count]) for count in range(1, len(closings) + 1)]
        return ["<nl/>"] * (closings[:1] == ["</table>"]) + ways or ["</doclang>"]

    def elements(self, text: str) -> list[Element]:
        return doclang.elements(text)


@dataclass(frozen=True)
class PaddleOcr(Markdown):
    """It writes text, or a table's cells where it was asked for `Table Recognition:`."""

    prompt: str = "OCR:"

    def elements(self, text: str) -> list[Element]:
        if text.lstrip().startswith(tuple(CELL_TAGS)):
            return [Element("table", cells=cells_of(text))]
        return super().elements(text)


DOCUMENT_FORMATS: dict[str, Markdown] = {
    "granite_docling": DocLang(),
    "lighton_ocr": Markdown(prompt=""),  # It was trained on the picture alone.
    "paddleocr_vl": PaddleOcr(),
}
