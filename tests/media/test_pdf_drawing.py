"""PDFs as people save them. Each is written here by hand."""

import os
import re
import zlib
from collections import OrderedDict
from unittest import mock

import numpy as np
import pypdfium2
import pytest

from foveal import MediaError
from foveal.media import pdf, pdfium
from foveal.media.blobs import FileBlob
from foveal.media.formats import format_of
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.pages import Page, pages_of
from foveal.media.sources import MediaAccess
from tests.media.documents import HELVETICA, PASSWORD, locked_pdf, stream, text_pdf, written_pdf
from tests.support.shared import shared_file

ANY_FILE = MediaAccess(any_local_file=True)
FIELD = "/Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Ada)/Rect[72 700 372 730]/F 4/DA(/Helv 14 Tf 0 g)"
APPEARANCE = stream(
    "BT /F1 14 Tf 2 8 Td (Ada) Tj ET", f"/Subtype/Form/BBox[0 0 300 30]/Resources<</Font<</F1 {HELVETICA}>>>>"
)
# A letter so rare that no usual machine has a font for it.
UNKNOWN_FONT = "<</Type/Font/Subtype/Type1/BaseFont/Makasar-Book/Encoding<</Differences[65/uniA7C0]>>>>"


@pytest.fixture
def first_page(tmp_path):
    def first_page(data, password=None, access=ANY_FILE):
        (path := tmp_path / "a.pdf").write_bytes(data)
        return open_image(pages_of(path, password)[0], access)

    return first_page


def ink(page):
    return int((page.decode() < 128).sum())


def sample(name):
    return open_image(pages_of(shared_file(f"faults/{name}.pdf"))[0], ANY_FILE)


@pytest.mark.parametrize("appearance", ["/AP<</N 6 0 R>>", ""])
def test_fields_keep_their_values_when_split_from_their_form(first_page, appearance):
    parts = {"page": "/Annots[5 0 R]", "objects": [f"<<{FIELD}{appearance}>>", APPEARANCE]}
    whole = first_page(written_pdf("", catalog="/AcroForm<</Fields[5 0 R]>>", **parts)).decode()
    split = first_page(written_pdf("", **parts))
    assert ink(split) > 500
    assert np.array_equal(split.decode(), whole)


@pytest.mark.parametrize(
    "annotation",
    [
        "/Highlight/C[1 1 0]/QuadPoints[72 730 372 730 72 700 372 700]/Contents(Why?)",
        "/Text/Contents(A note)/Open true",
        "/Link/Border[0 0 2]",
        "/Stamp/AP<</N 6 0 R>>",
    ],
)
def test_annotations_are_drawn_as_pdfium_draws_them_however_often(first_page, annotation):
    objects = [f"<</Type/Annot/Rect[72 700 372 730]/F 4/Subtype{annotation}>>", APPEARANCE]
    data = written_pdf(page="/Annots[5 0 R]", objects=objects)
    page = first_page(data)
    with pypdfium2.PdfDocument(data) as document:
        expected = np.array(document[0].render(200 / 72).to_pil())[:2200, :1700]
    assert np.array_equal(page.decode(), expected)
    assert np.array_equal(page.decode(), expected)


@pytest.mark.parametrize("unit", [72, 72 / 2.54, 10, 72 / 25.4])
def test_a_page_in_a_larger_unit_is_drawn_at_the_usual_size(first_page, unit):
    def letter(unit):
        text = f"BT /F1 {10 / unit:f} Tf {72 / unit:f} {700 / unit:f} Td (Order 5521) Tj ET"
        return written_pdf(text, size=(612 / unit, 792 / unit), page=f"/UserUnit {unit:f}")

    expected, page = ink(first_page(letter(1))), first_page(letter(unit))
    assert (page.width, page.height) == pytest.approx((1700, 2200), abs=1)
    assert ink(page) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("box", "content", "size"),
    [
        ((102, 132), "102 0 0 132 0 0 cm /P Do", (850, 1100)),
        ((132, 102), "0 102 -132 0 132 0 cm /P Do", (1100, 850)),
        ((102, 132), "51 0 0 66 0 0 cm /Twice Do", (850, 1100)),
        ((51, 660), "".join(f"q 51 0 0 66 0 {66 * row} cm /P Do Q " for row in range(10)), (556, 7194)),
        ((306, 396), "306 0 0 396 0 0 cm /P Do", (850, 1100)),
        ((252, 144), "17 0 0 22 0 0 cm /P Do", (700, 400)),
        ((612, 792), "".join(f"q 153 0 0 198 0 {198 * row} cm /P Do Q " for row in range(4)), (1700, 2200)),
    ],
    ids=["1200 dpi", "turned", "in a form", "in strips", "200 dpi", "a card's logo", "a whole sheet"],
)
def test_a_scan_on_a_small_page_is_drawn_large_enough_for_its_picture(first_page, box, content, size):
    grey = "/Subtype/Image/Width 850/Height 1100/ColorSpace/DeviceGray/BitsPerComponent 8/Filter/FlateDecode"
    objects = [
        stream(zlib.compress(bytes(850 * 1100)), grey),
        stream("/P Do", "/Subtype/Form/BBox[0 0 1 1]/Matrix[2 0 0 2 0 0]"),
    ]
    resources = "/XObject<</P 5 0 R/Twice 6 0 R>>"
    page = first_page(written_pdf(content, size=box, resources=resources, objects=objects))
    assert (page.width, page.height) == pytest.approx(size, abs=1)
    assert page.notes == ()


def test_a_business_card_keeps_its_size(first_page):
    page = first_page(written_pdf("BT /F1 7 Tf 20 70 Td (Ada Lovelace) Tj ET", size=(252, 144)))
    assert (page.width, page.height) == (700, 400)


@pytest.mark.parametrize("lead", [b"\xef\xbb\xbf", b"\r\n", b"<b>Warning</b>: headers sent\n", bytes(1024)])
def test_bytes_before_the_header_are_passed_over(first_page, lead):
    assert first_page(lead + written_pdf()).text_layer() == "Order 5521"


@pytest.mark.parametrize("head", [b'{"text": "%PDF-1.7\\n"}\n', b"PK\3\4 a.pdf%PDF-1.7\n"])
def test_a_file_that_only_holds_a_header_is_no_pdf(head):
    assert format_of(head) is None


def test_a_font_that_is_missing_is_named(first_page):
    text = "BT /F1 24 Tf 72 700 Td {} (AAA) Tj ET"
    [note] = first_page(written_pdf(text.format(""), font=UNKNOWN_FONT)).notes
    assert "install Makasar-Book" in note
    assert first_page(written_pdf(text.format("3 Tr"), font=UNKNOWN_FONT)).notes == ()  # as over a scan
    accents = first_page(written_pdf(r"BT /F1 24 Tf 72 700 Td (\351\337\326) Tj ET"))
    assert (accents.text_layer(), accents.notes) == ("éßÖ", ())


def test_only_a_dynamic_xfa_form_is_refused(first_page, caplog):
    form = {"catalog": "/AcroForm<</Fields[]/XFA 5 0 R>>", "objects": [stream("<xdp/>")]}
    assert ink(first_page(written_pdf(**form)))
    with pytest.raises(MediaError, match=r"dynamic XFA form.*print it to a new PDF"):
        first_page(written_pdf(**form | {"catalog": form["catalog"] + "/NeedsRendering true"}))
    assert not caplog.records


def test_the_samples_are_shown_as_a_viewer_shows_them():
    assert np.array_equal(sample("form-split-off").decode(), sample("form-whole").decode())
    assert sample("letter-in-inches").decode().shape == (2200, 1700, 3)
    assert sample("bom-first").text_layer() == "Order 5521"
    chinese = sample("chinese-font-not-embedded")
    assert bool(ink(chinese)) != ("install STSong-Light" in "".join(chinese.notes))
    with pytest.raises(MediaError, match="dynamic XFA"):
        sample("dynamic-xfa")


def test_a_password_is_checked_even_if_the_document_is_open(first_page):
    assert first_page(locked_pdf(), PASSWORD).decode().shape == (2200, 1700, 3)
    with pytest.raises(MediaError, match=r"^the PDF needs a password$"):
        first_page(locked_pdf())
    with pytest.raises(MediaError, match=r"^the PDF's password is wrong$"):
        first_page(locked_pdf(), "guess")


@pytest.mark.parametrize("data", [written_pdf(), locked_pdf("")])
def test_a_password_for_other_files_does_no_harm(first_page, data):
    assert first_page(data, PASSWORD).width == 1700


@pytest.fixture
def parse(monkeypatch):
    """Runs the child's part in this process, and counts the documents that it parses."""
    monkeypatch.setattr(pdf, "call_in_child", lambda function, *arguments, **_: function(*arguments))
    monkeypatch.setattr(pdfium, "_parsed", OrderedDict())
    with mock.patch.object(pdfium, "_parse", wraps=pdfium._parse) as parse:
        yield parse
    for document, _ in pdfium._parsed.values():
        document.close()


def test_a_document_is_parsed_once_and_few_are_kept(tmp_path, parse):
    paths = [tmp_path / f"{index}.pdf" for index in range(7)]
    files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for path in paths:
        texts = [f"{path.stem} of 7, page {number}" for number in range(5)]
        path.write_bytes(text_pdf(*texts))
        with pytest.raises(MediaError, match="cannot read page 6"):
            open_image(Page(path, 6), ANY_FILE)
        assert [open_image(page, ANY_FILE).text_layer() for page in pages_of(path)] == texts
    assert parse.call_count == 7
    assert len(pdfium._parsed) == 4
    assert len(os.listdir("/dev/fd")) <= files  # noqa: PTH208


def test_a_document_that_changed_while_it_was_read_is_not_kept(tmp_path, parse):
    (path := tmp_path / "a.pdf").write_bytes(text_pdf("Before its change"))
    with pytest.raises(MediaError, match="changed"):
        pdfium.on_page(FileBlob(path), pdfium.Key(1, None), 1, lambda _: path.write_bytes(text_pdf("After")))
    assert not pdfium._parsed


def test_a_document_that_has_grown_large_is_closed(first_page, parse, monkeypatch):
    monkeypatch.setattr(pdfium, "_MAX_BYTES_READ", 10_000)
    assert first_page(written_pdf("q Q " * 10_000)).width == 1700
    assert not pdfium._parsed


@pytest.mark.parametrize("count", [40, 160])
def test_a_large_document_with_a_wrong_xref_is_parsed_a_few_times(tmp_path, parse, monkeypatch, count):
    monkeypatch.setattr(pdfium, "_MAX_BYTES_READ", 1000)
    rng = np.random.default_rng(0)
    texts = [f"A) Tj %{rng.bytes(4000).hex()}\n(B" for _ in range(count)]  # each with a long comment
    (path := tmp_path / "a.pdf").write_bytes(re.sub(rb"startxref\s+\d+", b"startxref\n9", text_pdf(*texts)))
    assert len([open_image(page, ANY_FILE) for page in pages_of(path)]) == count
    assert parse.call_count <= 8


@pytest.mark.parametrize("settled_seconds", [3, -1])
def test_a_rewritten_file_is_parsed_again(tmp_path, monkeypatch, settled_seconds):
    monkeypatch.setattr("foveal.media.blobs._SETTLED_SECONDS", settled_seconds)
    path, digests = tmp_path / "a.pdf", set()
    for text in ("One", "Three"):
        path.write_bytes(text_pdf(text))
        page = open_image(Page(path, 1), ANY_FILE)
        assert page.text_layer() == text
        digests.add(page.digest())
    assert len(digests) == 2


def test_forms_that_draw_each_other_without_end_fail_alone(first_page):
    def form(number):
        entries = f"/Subtype/Form/BBox[0 0 9 9]/Resources<</XObject<</X {number + 1} 0 R>>>>"
        return stream("/X Do " * 14 if number < 12 else "0 0 9 9 re f", entries)

    bomb = written_pdf("/X Do", resources="/XObject<</X 5 0 R>>", objects=map(form, range(5, 13)))
    limits = MediaLimits(max_decode_bytes=200 * 2**20)
    with pytest.raises(MediaError, match=r"drawing page 1 took more than .* memory \(max_decode_bytes\)"):
        first_page(bomb, access=MediaAccess(any_local_file=True, limits=limits))
    assert ink(first_page(written_pdf("0 0 9 9 re f"))) == 25 * 25 * 3


def test_a_region_is_drawn_afresh_where_a_picture_is_enlarged(first_page):
    # Four black bars, each an eighth of a point wide, within what is under three pixels of the whole page.
    bars = " ".join(f"{306 + index / 4} 0 0.125 396 re f" for index in range(4))
    page = first_page(written_pdf(bars))
    part = page.region((0.5, 0.5 - 0.25 / 792, 0.5 + 1 / 612, 0.5 + 0.25 / 792), 80)
    assert part.shape == (40, 80, 3)
    assert (part[:19] == 255).all()
    assert part[30, 5::10, 0].tolist() == [0, 255] * 4


@pytest.mark.parametrize(("box", "shape"), [((0, 0, 1, 1), (220, 170)), ((-1, 0.75, 0.5, 2), (142, 220))])
def test_a_region_of_a_page_is_that_of_its_picture(first_page, box, shape):
    page = first_page(written_pdf("1 0 0 rg 0 0 153 99 re f 0 0 1 rg 306 396 306 396 re f"))
    drawn, cropped = page.region(box, 220), open_image(page.decode(), ANY_FILE).region(box, 220)
    assert drawn.shape == cropped.shape == (*shape, 3)
    assert drawn[-1, 0].tolist() == cropped[-1, 0].tolist() == [255, 0, 0]
    assert np.abs(drawn.astype(int) - cropped).mean() < 1
