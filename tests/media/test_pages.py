import pickle

import numpy as np
import pytest

from foveal import MediaError, RequestError
from foveal.media.image import open_image
from foveal.media.pages import Page, chosen_pages, pages_of
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import card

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
