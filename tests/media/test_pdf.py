from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pypdfium2
import pytest

from foveal import MediaError
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.pages import Page, pages_of
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import card, corners, pdf_bytes

ANY_FILE = MediaAccess(any_local_file=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.pdf"


def test_each_page_is_its_own_upright_picture(path):
    pictures = [card(400, 200), card(400, 200).rotate(180)]
    document = pypdfium2.PdfDocument(pdf_bytes([*pictures, pictures[0]]))
    document[2].set_rotation(90)
    document.save(path)
    pictures.append(pictures[0].rotate(-90, expand=True))
    pages = [open_image(page, ANY_FILE) for page in pages_of(path)]
    assert [(page.width, page.height) for page in pages] == [picture.size for picture in pictures]
    assert len({page.digest() for page in pages}) == 3
    assert [corners(page.decode()) for page in pages] == [corners(np.array(p)) for p in pictures]


@pytest.mark.parametrize(
    ("size", "max_pixels"), [((90, 60), 10**9), ((90, 60), 5000), ((20000, 1), 10**9), ((20000, 1), 500)]
)
def test_a_page_of_any_size_has_bounded_pixels(path, size, max_pixels):
    path.write_bytes(pdf_bytes([PIL.Image.new("RGB", size)], dpi=1))
    page = open_image(Page(path, 1), MediaAccess(None, True, (), MediaLimits(max_pixels=max_pixels)))
    assert page.decode().shape == (page.height, page.width, 3)
    assert page.width * page.height <= min(4_000_000, max_pixels)
    assert page.width <= 8192
    assert "the page is large" in page.notes[0]


def test_threads_get_the_same_pixels(path):
    path.write_bytes(pdf_bytes([card(300 + 10 * index, 200) for index in range(8)]))
    pages = pages_of(path) * 8
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda page: open_image(page, ANY_FILE).digest(), pages))
    assert drawn == [open_image(page, ANY_FILE).digest() for page in pages]


def test_damage_and_forbidden_files_are_refused(path):
    path.write_bytes(pdf_bytes([card()]))
    with pytest.raises(MediaError, match="local files are not read"):
        open_image(Page(path, 1), MediaAccess())
    with pytest.raises(MediaError, match="cannot read page 2"):
        open_image(Page(path, 2), ANY_FILE)
    path.write_bytes(b"%PDF-1.4 and no more")
    with pytest.raises(MediaError, match="cannot read the PDF"):
        pages_of(path)
