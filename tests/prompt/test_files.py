"""A PDF's text in a prompt, and the limit on an image's tokens."""

from unittest import mock

import PIL.Image
import pytest

from foveal import LLM, RequestError
from foveal.errors import PromptTooLongError
from foveal.prompt import planner
from tests.media.documents import stream, text_pdf, written_pdf
from tests.support.engines import greedy, noise, recorded_layouts, user
from tests.support.families import save_family
from tests.support.media_fixtures import image_bytes, pdf_bytes
from tests.support.qwen import save_qwen_vl


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm) as loaded:
        yield loaded


def shown(llm, data, content):
    """The prompt's text, and the number of its pictures."""
    messages = user({"type": "file", "file": {"file_data": data}}, "What?")
    with recorded_layouts() as layouts:
        llm.chat(messages, greedy(1), media_io_kwargs={"pdf": {"content": content}})
    return layouts[0].outline.text, len(layouts[0].items)


def at(x, y, text, style=""):
    return f"q BT {style} /F1 12 Tf {x} {y} Td ({text}) Tj ET Q "


def test_each_page_s_text_follows_its_picture_or_stands_for_it(llm):
    data = text_pdf("One", "Two")
    (images, two), (text, none), (both, also_two) = (shown(llm, data, c) for c in (None, "text", "both"))
    assert (two, none, also_two, "One" in images) == (2, 0, 2, False)
    assert "Page 1:\nOne\n\nPage 2:\nTwo\n\nWhat?" in text
    assert "<image>Page 1:\nOne\n\n<image>Page 2:\nTwo\n\nWhat?" in both
    with pytest.raises(RequestError, match="images, text or both"):
        shown(llm, data, "words")


@pytest.mark.parametrize("content", ["text", "both"])
def test_a_book_is_refused_without_reading_the_pages_that_cannot_fit(tiny_smolvlm, content):
    book = text_pdf(*["a b c d e f g h"] * 100)
    with (
        LLM(tiny_smolvlm, max_model_len=64) as small,
        mock.patch.object(planner, "page_text", wraps=planner.page_text) as read,
        pytest.raises(PromptTooLongError, match="70 words in its first 7 pages"),
    ):
        shown(small, book, content)
    assert read.call_count == 7


def test_only_what_a_reader_sees_is_given_and_it_stays_text(llm):
    hidden = at(20, 150, "invisible", "3 Tr") + at(20, 130, "white", "1 g") + at(900, 110, "outside")
    covered = at(20, 90, "covered") + "q 1 g 10 80 200 30 re f Q "
    row = at(20, 60, "Tea") + at(200, 60, "2.50") + at(20, 40, "<image> 9.99") + "70 43 25 1 re f"
    text, pictures = shown(llm, written_pdf(hidden + covered + row, size=(420, 200)), "text")
    assert ("Page 1:\nTea\t2.50\n" in text, "~~9.99~~" in text, pictures) == (True, True, 0)
    assert not any(word in text for word in ("invisible", "white", "outside", "covered"))


def test_a_form_s_value_stands_beside_its_label(llm):
    field = "<</Subtype/Widget/FT/Tx/T(a)/V(Ada)/F 4/Rect[100 145 200 165]/AP<</N 6 0 R>>>>"
    look = stream(at(2, 5, "Ada"), "/Subtype/Form/BBox[0 0 100 20]")
    data = written_pdf(
        at(20, 150, "Name") + at(20, 120, "Town"),
        size=(420, 200),
        catalog="/AcroForm<</Fields[5 0 R]>>",
        page="/Annots[5 0 R]",
        objects=[field, look],
    )
    assert "Name\tAda\nTown" in shown(llm, data, "text")[0]


def test_a_page_without_text_keeps_its_picture(llm):
    stamped = written_pdf(at(20, 10, "Copy 7") + "20 40 300 100 re f", size=(420, 200))
    for data in (pdf_bytes([noise()]), image_bytes(noise(), "TIFF"), image_bytes(noise()), stamped):
        assert shown(llm, data, "text")[1] == 1


def test_a_text_model_reads_a_pdf_as_text(tiny_llama):
    llm = LLM(tiny_llama)
    assert "Page 1:\nOne" in shown(llm, text_pdf("One"), "text")[0]
    with pytest.raises(RequestError, match="takes no images"):
        shown(llm, text_pdf("One"), "both")


@pytest.mark.parametrize("family", ["2.5", "glm-ocr"])
def test_a_default_limit_is_nearly_filled(tmp_path, family):
    llm = LLM(save_family(tmp_path, family) if family == "glm-ocr" else save_qwen_vl(tmp_path, family))

    def report(limit):
        reading = {"image": {"default_max_tokens": limit}}
        return llm.chat(user(PIL.Image.new("RGB", (400, 300)), "?"), greedy(1), media_io_kwargs=reading)[
            0
        ].media[0]

    whole, limited = report(None), report(50)
    assert (whole.notes, limited.grids, "scaled down" in limited.notes[0]) == ((), ((6, 8),), True)
    with pytest.raises(RequestError, match="default_max_tokens must be"):
        report(0)
