import io

import numpy as np
import PIL.Image
import pytest
import torch

from foveal.errors import MediaError
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import UPRIGHT_CORNERS, card, corners, image_bytes, noise

ACCESS = MediaAccess()


def read(source, **options):
    return open_image(source, ACCESS, **options).decode()


def sideways_jpeg():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return image_bytes(card().rotate(90, expand=True), "JPEG", exif=exif)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_pil_image_is_turned_without_being_changed(loaded):
    picture = PIL.Image.open(io.BytesIO(sideways_jpeg()))
    if loaded:
        picture.load()
    assert corners(read(picture)) == UPRIGHT_CORNERS
    assert (picture.size, picture.getexif()[0x0112], bool(picture.tile)) == ((64, 96), 6, not loaded)
    assert np.array_equal(picture, PIL.Image.open(io.BytesIO(sideways_jpeg())))


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"])
def test_a_pil_image_is_read_from_its_file_only_until_it_is_loaded(tmp_path, kind, on_disk, frames):
    more = {"save_all": True, "append_images": [card().rotate(180)]} if kind not in ("JPEG", "BMP") else {}
    data = image_bytes(card(), kind, **(more if frames > 1 else {}))
    (tmp_path / "card").write_bytes(data)
    with PIL.Image.open(tmp_path / "card" if on_disk else io.BytesIO(data)) as picture:
        assert open_image(picture, ACCESS).digest() == open_image(data, ACCESS).digest()
        picture.paste(picture.getpixel((0, 0)), (0, 0, *picture.size))
        assert len(np.unique(read(picture).reshape(-1, 3), axis=0)) == 1


def test_a_lazy_image_can_be_closed_once_opened(tmp_path):
    (tmp_path / "card.jpg").write_bytes(sideways_jpeg())
    with PIL.Image.open(tmp_path / "card.jpg") as picture:
        image = open_image(picture, ACCESS)
    assert corners(image.decode()) == UPRIGHT_CORNERS
    assert image.digest() == open_image(sideways_jpeg(), ACCESS).digest()


def test_a_lazy_images_draft_and_frame_are_honoured():
    drafted = PIL.Image.open(io.BytesIO(image_bytes(card(), "JPEG")))
    drafted.draft("RGB", (48, 32))
    assert read(drafted).shape == (32, 48, 3)

    pages = PIL.Image.open(io.BytesIO(image_bytes(card(8, 8), "TIFF", save_all=True, append_images=[card()])))
    pages.seek(1)
    image = open_image(pages, ACCESS)
    assert (image.decode().shape, image.notes) == (
        (64, 96, 3),
        ("only frame 2 of a multi-frame image is used",),
    )


@pytest.mark.parametrize("mode", ["P", "PA", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"])
def test_colour_modes_become_rgb(mode):
    picture = card().convert("RGBA").convert(mode) if mode in ("RGBa", "PA") else card().convert(mode)
    assert corners(read(picture)) == UPRIGHT_CORNERS


@pytest.mark.parametrize(("width", "height"), [(22, 3), (3, 22), (3, 3), (499, 1), (4, 3)])
def test_layout_is_declared_not_guessed(width, height):
    samples = noise(width, height)
    assert np.array_equal(read(samples), samples)
    assert np.array_equal(read(torch.from_numpy(samples).permute(2, 0, 1).contiguous()), samples)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((3, 64, 96), np.uint8), "array must be height x width x channels"),
        (torch.zeros(64, 96, 3), "tensor must be channels x height x width"),
        (np.zeros((1, 8, 8, 3), np.uint8), "array must be"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.full((8, 8, 3), np.nan), "not finite"),
        (np.full((8, 8, 3), 256), r"0\.\.255"),
        (torch.full((3, 8, 8), -1.5), r"0\.\.255"),
        (noise(8, 8) / 255, "multiply them by 255"),
        (np.zeros((8, 8), complex), "complex"),
        (None, "not NoneType"),
    ],
)
def test_unfit_objects_are_refused(source, cause):
    with pytest.raises(MediaError, match=cause):
        open_image(source, ACCESS)


def test_every_element_type_gives_the_same_pixels():
    samples = noise(9, 7)
    tensor = torch.from_numpy(samples).permute(2, 0, 1)
    sources = [samples.astype(np.int64), samples.astype(np.uint16) * 257, (samples - 0.3).clip(0)]
    for source in [*sources, tensor.bfloat16(), tensor.float().requires_grad_()]:
        assert np.array_equal(read(source), samples)


def test_grey_mask_black_and_transparent_arrays():
    assert read(np.array([[7, 9]], np.uint8)).tolist() == [[[7] * 3, [9] * 3]]
    assert read(np.array([[True, False]])).tolist() == [[[255] * 3, [0] * 3]]
    assert read(np.zeros((1, 1, 3))).tolist() == [[[0] * 3]]
    assert read(torch.zeros(4, 1, 1), background=(1, 2, 3)).tolist() == [[[1, 2, 3]]]


def test_the_result_does_not_share_the_callers_memory():
    samples = noise(8, 8)
    assert not np.shares_memory(read(samples), samples)


def test_digests_cover_shape_and_palette():
    data = noise(6, 4)
    red, blue = PIL.Image.new("P", (4, 4)), PIL.Image.new("P", (4, 4))
    red.putpalette([255, 0, 0])
    blue.putpalette([0, 0, 255])
    digests = [open_image(source, ACCESS).digest() for source in (data, data.reshape(6, 4, 3), red, blue)]
    assert len(set(digests)) == 4
    assert open_image(PIL.Image.fromarray(data), ACCESS).digest() == digests[0]


@pytest.mark.parametrize("source", [card(65, 64), noise(65, 64), torch.zeros(3, 64, 65)])
def test_the_pixel_limit_holds_for_objects(source):
    with pytest.raises(MediaError, match="max_pixels"):
        open_image(source, MediaAccess(limits=MediaLimits(max_pixels=64 * 64)))
