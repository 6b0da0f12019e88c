"""What a page lacks is named, and a flaw that costs nothing is not."""

import io
import re
import zlib

import pikepdf
import pytest

from foveal import MediaError
from foveal.media.blobs import MemoryBlob
from foveal.media.image import open_image
from foveal.media.pages import SentPage
from foveal.media.sources import MediaAccess
from tests.media.documents import PASSWORD, portfolio, stream, written_pdf
from tests.support.engines import noise
from tests.support.media_fixtures import image_bytes

LINES = "".join(f"BT /F1 10 Tf 72 {700 - 12 * line} Td (Line {line**3}) Tj ET\n" for line in range(50))
PACKED = zlib.compress(LINES.encode())
FLATE = "/Filter/FlateDecode"
FORM = "/Subtype/Form/BBox[0 0 612 792]"
PICTURE = "/Subtype/Image/Width 8/Height 8/ColorSpace/DeviceRGB/BitsPerComponent 8"
STAMP = "/Annots[<</Subtype/Stamp/Rect[0 0 99 99]/AP<</N 5 0 R>>>>]"
JPEG = image_bytes(noise().resize((8, 8)), "JPEG")
BROKEN = {
    "cut": PACKED[:200],
    "zeroed": PACKED[:200] + bytes(40) + PACKED[240:],
    "with one wrong bit": PACKED[:-40] + bytes([PACKED[-40] ^ 1]) + PACKED[-39:],
    "not packed": LINES.encode(),
}


def doubts(data, password=None, number=1):
    page = open_image(SentPage(MemoryBlob(data), number, password), MediaAccess())
    assert page.notes == page.doubts
    return " ".join(page.doubts)


def with_content(data, entries=FLATE):
    return written_pdf(objects=[stream(data, entries)]).replace(b"Contents 4", b"Contents 5")


def drawing(data, entries, *others):
    """Through a form, which takes the page's resources."""
    objects = [stream("/Y Do", FORM), stream(data, entries), *others]
    return written_pdf("/X Do", resources="/XObject<</X 5 0 R/Y 6 0 R>>", objects=objects)


def with_font(data):
    font = "<</Type/Font/Subtype/TrueType/BaseFont/Own/FontDescriptor<</FontFile2 5 0 R>>>>"
    return written_pdf(font=font, objects=[stream(data, FLATE)])


@pytest.mark.parametrize("kind", BROKEN)
def test_a_stream_that_does_not_inflate_is_named(kind):
    assert "damaged (content)" in doubts(with_content(BROKEN[kind]))
    assert "damaged (content)" in doubts(drawing(BROKEN[kind], FORM + FLATE))
    assert "damaged (a picture)" in doubts(drawing(BROKEN[kind], PICTURE + FLATE))
    assert "damaged (a font)" in doubts(with_font(BROKEN[kind]))


@pytest.mark.parametrize(
    "content", [LINES + "BT (Tot", LINES + "BT 72 10", LINES + ") >> ]" + LINES, "these are no operators"]
)
def test_content_that_cannot_be_parsed_is_named(content):
    assert "damaged (content)" in doubts(written_pdf(content))
    assert "damaged (content)" in doubts(drawing(content, FORM))


@pytest.mark.parametrize(
    ("data", "part"),
    [
        (written_pdf().replace(b"Contents 4", b"Contents 9"), "content"),
        (written_pdf().replace(b"4 0 obj", b"\0" * 7), "content"),
        (written_pdf().replace(b"Contents 4 0 R", b"Contents[4 0 R 9 0 R]"), "content"),
        (with_content("not base 85 \x7f~>", "/Filter/ASCII85Decode"), "content"),
        (written_pdf("/X Do", resources="/XObject<</X 9 0 R>>"), "a picture"),
        (drawing(JPEG[:-20], PICTURE + "/Filter/DCTDecode"), "a picture"),
        (drawing(bytes(192), PICTURE + "/SMask 7 0 R", stream(PACKED[:9], PICTURE + FLATE)), "a picture"),
        (written_pdf(font="9 0 R"), "a font"),
        (with_font(PACKED).replace(b"FontFile2 5", b"FontFile2 9"), "a font"),
        (written_pdf(page=STAMP, objects=[stream("BT (Paid", FORM)]), "content"),
    ],
    ids=range(10),
)
def test_a_part_that_is_lost_is_named(data, part):
    assert f"damaged ({part})" in doubts(data)


@pytest.mark.parametrize(
    "data",
    [
        with_content(PACKED),
        with_content(PACKED + b"\r\n"),
        with_content(PACKED[:-4]),
        with_content(b""),
        with_font(PACKED),
        drawing(JPEG + bytes(9), PICTURE + "/Filter/DCTDecode"),
        drawing("/X Do", FORM),
        written_pdf(LINES + "nan 0 m"),
        written_pdf("BI /W 2/H 1/BPC 8/CS/G ID )( EI"),
        written_pdf("q Q " * 2**18 + LINES),
        written_pdf().replace(b"/Contents 4 0 R", b" " * 15),
        written_pdf().replace(b"Length 4", b"Length 1"),
        re.sub(rb"startxref\s+\d+", b"startxref\n9", written_pdf()),
        bytes(1024) + written_pdf(),
        written_pdf(resources="/XObject<</Unused 5 0 R>>", objects=[stream(PACKED[:99], FORM + FLATE)]),
        written_pdf("BT /F#e9 9 Tf (A) Tj ET", font="<</Type/Font>>/F#e9<</Type/Font/BaseFont/Courier>>"),
        written_pdf("BT /Undeclared 9 Tf (A) Tj ET"),
    ],
    ids=range(17),
)
def test_a_flaw_that_loses_nothing_is_no_doubt(data):
    assert doubts(data) == ""


@pytest.mark.parametrize("own_password", [PASSWORD, ""])
def test_only_the_damaged_page_of_a_locked_file_is_named(own_password):
    with pikepdf.open(io.BytesIO(written_pdf())) as document:
        document.add_blank_page().Contents = document.make_stream(b"BT (Tot")
        document.save(file := io.BytesIO(), encryption=pikepdf.Encryption(user=own_password, owner="x", R=4))
    assert [bool(doubts(file.getvalue(), PASSWORD, number)) for number in (1, 2)] == [False, True]


def test_a_portfolio_is_not_taken_for_its_cover():
    with pytest.raises(MediaError, match=r"portfolio, and its files \(0.pdf, 1.pdf, 2.pdf and 2 more\)"):
        doubts(portfolio(files=5))
    assert "portfolio, and its files (0.pdf) are not read" in doubts(portfolio(files=1, pages=2))
    assert doubts(portfolio(files=0)) == doubts(portfolio(files=1, is_marked=False)) == ""
