import io
import pickle
import warnings

import numpy as np
import PIL.Image
import pytest
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from foveal import MediaError, RequestError
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.pages import Page, chosen_pages, pages_of
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import card, corners, image_bytes
from tests.support.shared import shared_file

ANY_FILE = MediaAccess(any_local_file=True)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, [1, 2, 3, 4, 5, 6, 7]),
        ("1-3,7", [1, 2, 3, 7]),
        (" 1 \u2013 3 ,\u00a07, ", [1, 2, 3, 7]),
        ("5-", [5, 6, 7]),
        ("-2 4", [1, 2, 4]),
        ("7,2-4,3,1-2", [1, 2, 3, 4, 7]),
        ("6-999999999", [6, 7]),
        ("8,9-", []),
    ],
)
def test_pages_are_chosen_as_in_a_print_dialogue(selection, expected):
    assert chosen_pages(selection, 7) == expected


@pytest.mark.parametrize("selection", ["", ",", "-", "0", "0-2", "-0", "3-1", "1-2-3", "a", "1.5", "1" * 12])
def test_a_selection_that_makes_no_sense_is_refused(selection):
    with pytest.raises(RequestError, match="as in 1-3,7"):
        chosen_pages(selection, 7)


def test_a_selection_has_a_limit_on_its_length():
    with pytest.raises(RequestError, match="at most 4,096 characters"):
        chosen_pages("1" + " " * 4096, 7)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_every_page_of_a_tiff_is_read(tmp_path, compression):
    pictures = [card(60, 40), card(30, 50).convert("L"), card(60, 40).rotate(180)]
    pictures[0].save(tmp_path / "a.tif", save_all=True, append_images=pictures[1:], compression=compression)
    pages = [open_image(page, ANY_FILE) for page in pages_of(tmp_path / "a.tif")]
    for page, picture in zip(pages, pictures, strict=True):
        assert np.array_equal(page.decode(), picture.convert("RGB"))
        assert (page.notes, page.text_layer()) == ((), "")
    assert len({page.digest() for page in pages}) == 3
    with pytest.raises(MediaError, match="cannot read page 4"):
        open_image(Page(tmp_path / "a.tif", 4), ANY_FILE)


def test_a_page_travels_with_its_password_and_does_not_show_it(tmp_path):
    page = Page(tmp_path / "a.pdf", 2, "sesame")
    assert pickle.loads(pickle.dumps(page)).password == "sesame"
    assert "sesame" not in repr(page)


def frames_of(tmp_path, data):
    (path := tmp_path / "a.tif").write_bytes(data)
    return pages_of(path)


@pytest.mark.parametrize("options", [{"big_tiff": True}, {"compression": "group4"}])
def test_tiffs_of_other_layouts_have_pages_too(tmp_path, options):
    pictures = [card(60 + index, 40).convert("1") for index in range(3)]
    pages = frames_of(
        tmp_path, image_bytes(pictures[0], "TIFF", save_all=True, append_images=pictures[1:], **options)
    )
    for page, picture in zip(pages, pictures, strict=True):
        assert np.array_equal(open_image(page, ANY_FILE).decode(), picture.convert("RGB"))


def test_a_thumbnail_is_no_page(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for width, kind in [(60, 2), (6, 1), (70, 2)]:
            card(width, 40).save(file, "TIFF", tiffinfo={Tag.NewSubfileType: kind})
            file.newFrame()
    assert [open_image(page, ANY_FILE).width for page in pages_of(tmp_path / "a.tif")] == [60, 70]


def test_a_tiff_that_is_cut_short_loses_only_its_later_pages(tmp_path):
    data = image_bytes(card(), "TIFF", save_all=True, append_images=[card()] * 2, compression="tiff_lzw")
    first, second = frames_of(tmp_path, data[: len(data) // 2])
    assert np.array_equal(open_image(first, ANY_FILE).decode(), card())
    with pytest.raises(MediaError, match="TIFF"), warnings.catch_warnings(action="ignore"):
        open_image(second, ANY_FILE)


def test_pages_that_lead_in_a_circle_end(tmp_path):
    data = bytearray(image_bytes(card(), "TIFF"))
    link = 10 + 12 * data[8]
    data[link : link + 4] = data[4:8]
    assert len(frames_of(tmp_path, data)) == 1


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [
        ((204, 98), 1, (204, 204)),
        ((204, 98), 6, (204, 204)),
        ((204, 196), 1, (204, 102)),
        ((100, 200), 1, (408, 98)),
        ((300, 299.9), 1, (204, 98)),
        ((300, 1), 1, (204, 98)),
        ((300, 0), 1, (204, 98)),
    ],
)
def test_a_fax_has_square_pixels(tmp_path, dpi, orientation, size):
    tags = {Tag.XResolution: dpi[0], Tag.YResolution: dpi[1], Tag.Orientation: orientation}
    data = image_bytes(card(204, 98), "TIFF", tiffinfo=tags)
    loaded = PIL.Image.open(io.BytesIO(data))
    loaded.load()
    expected = corners(np.array(card().rotate(-90 if orientation == 6 else 0, expand=True)))
    for source in (data, loaded, *frames_of(tmp_path, data)):
        image = open_image(source, ANY_FILE)
        assert (image.width, image.height) == image.decode().shape[1::-1] == size
        assert corners(image.decode()) == expected


def test_a_fax_is_limited_at_the_size_that_it_is_shown():
    data = image_bytes(card(100, 50), "TIFF", dpi=(200, 100))
    with pytest.raises(MediaError, match="100x100 pixels exceed"):
        open_image(data, MediaAccess(limits=MediaLimits(max_pixels=5000)))


def test_the_sample_fax_is_as_high_as_its_paper():
    image = open_image(shared_file("faults/fax-204x98.tif"), ANY_FILE)
    assert image.decode().shape == (11 * 204, 1728, 3)
