import io
import re
import struct
import zlib

import numpy as np
import PIL.Image
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageFile, ImageOps

from foveal.errors import MediaError
from foveal.media.image import open_image
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import UPRIGHT_CORNERS, card, corners, image_bytes, noise
from tests.support.shared import shared_file

ACCESS = MediaAccess(any_local_file=True)
PILLOW_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]
STORED_AS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def read(source, **options):
    return open_image(source, ACCESS, **options).decode()


def encoded(picture, format):
    if format != "HEIC":
        return image_bytes(picture, format)
    file = io.BytesIO()
    pillow_heif.from_pillow(picture).save(file)
    return file.getvalue()


def exif(orientation):
    tags = PIL.Image.Exif()
    tags[0x0112] = orientation
    return tags


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def one_row_png(width, depth, colour_type, row, clear):
    header = struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"tRNS": clear, b"IDAT": zlib.compress(b"\0" + row), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


@pytest.mark.parametrize("format", [*PILLOW_FORMATS, "HEIC"])
def test_each_format_gives_an_array_that_the_caller_owns(format):
    image = open_image(encoded(card(), format), ACCESS)
    pixels = image.decode()
    assert (image.width, image.height, image.notes) == (96, 64, ())
    assert (pixels.shape, pixels.dtype, pixels.flags.c_contiguous) == ((64, 96, 3), np.uint8, True)
    pixels[:] = 0
    assert corners(image.decode()) == UPRIGHT_CORNERS


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_orientation_is_applied_before_the_size_is_reported(format, orientation):
    data = image_bytes(STORED_AS[orientation](np.asarray(card())), format, exif=exif(orientation))
    image = open_image(data, ACCESS)
    assert (image.width, image.height) == (96, 64)
    assert corners(image.decode()) == UPRIGHT_CORNERS


def test_orientation_after_a_pngs_pixels_is_found_without_decoding(monkeypatch):
    data = image_bytes(STORED_AS[6](np.asarray(card())))
    data = data[:-12] + png_chunk(b"eXIf", exif(6).tobytes()[6:]) + data[-12:]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("pixels were decoded"))
        image = open_image(data, ACCESS)
    assert (image.width, image.height) == (96, 64)
    assert corners(image.decode()) == UPRIGHT_CORNERS


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("block", [b"Exif\0\0garbled!", b"Exif\0\0II*\0\x08\0\0\0\xff\xff", exif(77)])
def test_garbled_exif_means_no_turn(block):
    assert corners(read(image_bytes(card(), "JPEG", exif=block))) == UPRIGHT_CORNERS


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("background", [(255, 255, 255), (10, 90, 200)])
def test_transparency_shows_the_background(channels, background):
    samples = noise(32, 32, channels=channels)
    samples[..., -1] = 0
    samples[8:16, 8:16] = [0] * (channels - 1) + [255]
    expected = np.full((32, 32, 3), background)
    expected[8:16, 8:16] = 0
    assert np.array_equal(read(image_bytes(samples), background=background), expected)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "clear", "opaque"),
    [
        (4, 0, b"\x5a", b"\0\x05", 170),
        (16, 0, b"\x12\x34\x12\x35", b"\x12\x34", 0x12),
        (16, 2, b"\x12\x34" * 3 + b"\x34\x12" * 3, b"\x12\x34" * 3, 0x34),
    ],
)
def test_a_pngs_transparent_colour_works_at_every_depth(depth, colour_type, row, clear, opaque):
    pixels = read(one_row_png(2, depth, colour_type, row, clear), background=(1, 2, 3))
    assert pixels.tolist() == [[[1, 2, 3], [opaque] * 3]]


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bit_greys_keep_256_levels(format, dtype):
    ramp = np.tile(np.arange(256) * 257, (8, 1)).astype(dtype)
    assert read(image_bytes(ramp, format))[3, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (0, 65535), (-40, 60)])
def test_float_greys_are_scaled_with_a_note(low, high):
    image = open_image(image_bytes(np.linspace(low, high, 256, dtype=np.float32)[None], "TIFF"), ACCESS)
    assert image.decode()[0, :, 0].tolist() == list(range(256))
    assert "scaled" in image.notes[0]


def test_cmyk_keeps_its_colours():
    assert corners(read(image_bytes(card().convert("CMYK"), "JPEG"))) == UPRIGHT_CORNERS


@pytest.mark.parametrize("format", ["GIF", "TIFF", "WEBP", "PNG"])
def test_the_first_of_several_frames_is_used_with_a_note(format):
    image = open_image(image_bytes(card(), format, save_all=True, append_images=[card().rotate(180)]), ACCESS)
    assert image.notes == ("only the first of 2 frames is used",)
    assert corners(image.decode()) == UPRIGHT_CORNERS


@pytest.mark.parametrize(("width", "height"), [(1, 1), (22, 3), (499, 1), (3, 22), (4096, 70)])
def test_odd_shapes_come_through_unchanged(width, height):
    samples = noise(width, height)
    assert np.array_equal(read(image_bytes(samples, "BMP")), samples)


@pytest.mark.parametrize("host_tolerates_truncation", [False, True])
@pytest.mark.parametrize("format", [*PILLOW_FORMATS, "HEIC"])
def test_truncated_files_are_refused(format, host_tolerates_truncation, monkeypatch):
    data = encoded(PIL.Image.fromarray(noise(64, 64)), format)
    whole = read(data)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", host_tolerates_truncation)
    assert np.array_equal(read(data), whole)
    with pytest.raises(MediaError):
        read(data[:-128])


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_that_ends_early_is_told_from_one_that_is_grey(mode, options):
    pixels = noise(64, 64)
    pixels[48:] = 128
    data = image_bytes(PIL.Image.fromarray(pixels).convert(mode), "JPEG", **options)
    assert abs(int(read(data)[-1, -1, 0]) - 128) <= 1
    with pytest.raises(MediaError, match="truncated"):
        read(data[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}], ids=str)
def test_a_progressive_jpeg_that_ends_early_is_refused_wherever_it_is_cut(mode, options):
    data = image_bytes(PIL.Image.fromarray(noise(64, 64)).convert(mode), "JPEG", progressive=True, **options)
    whole = np.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGB"))
    assert np.array_equal(read(data + b"a phone's trailer"), whole)
    scans = [found.start() for found in re.finditer(b"\xff\xda", data)]
    for cut in [*scans[1:], *range(scans[0] + 20, len(data) - 8, 97)]:
        with pytest.raises(MediaError):
            read(data[:cut] + b"\xff\xd9")


def test_a_jpeg_whose_end_was_never_written_or_hides_behind_a_trailer_is_refused():
    data = image_bytes(noise(64, 64), "JPEG")
    for ending in (bytes(9000), b"\xff\xd9a phone's trailer"):
        with pytest.raises(MediaError, match="truncated"):
            read(data[: len(data) // 2] + ending)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!doctype html><p>Not found", "HTML"),
        (b"%PDF-1.7", "PDF"),
        (image_bytes(card(), "PPM"), "unknown format"),
    ],
    ids=["empty", "html", "pdf", "ppm"],
)
def test_other_data_are_refused_by_name(data, cause):
    with pytest.raises(MediaError, match=cause):
        open_image(data, ACCESS)


@pytest.mark.parametrize("format", [*PILLOW_FORMATS, "HEIC"])
def test_the_pixel_limit_is_exact_and_checked_on_opening(format):
    access = MediaAccess(limits=MediaLimits(max_pixels=64 * 64))
    assert open_image(encoded(card(64, 64), format), access).width == 64
    with pytest.raises(MediaError, match=r"65x64.*max_pixels"):
        open_image(encoded(card(65, 64), format), access)


def test_digests_differ_whenever_pixels_do():
    clear = image_bytes(noise(8, 8, channels=4))
    assert open_image(clear, ACCESS).digest() == open_image(bytearray(clear), ACCESS).digest()
    assert open_image(clear, ACCESS).digest() != open_image(clear, ACCESS, background=(0, 0, 0)).digest()
    assert open_image(clear, ACCESS).digest() != open_image(image_bytes(card()), ACCESS).digest()


@pytest.mark.parametrize("background", ["white", (0, 0), (0, 0, 256), (0.5, 0, 0)])
def test_a_bad_background_is_refused(background):
    with pytest.raises(MediaError, match="background"):
        open_image(card(), ACCESS, background=background)


INTACT = [image_bytes(card(24, 16), format) for format in PILLOW_FORMATS]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, len(INTACT) - 1), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4)
)
def test_a_damaged_file_is_read_at_its_stated_size_or_refused_in_one_line(which, changes):
    data = bytearray(INTACT[which])
    for position, value in changes:
        data[position % len(data)] = value
    try:
        image = open_image(data, MediaAccess(limits=MediaLimits(max_pixels=10**5)))
        outcome = image.decode().shape == (image.height, image.width, 3)
    except MediaError as error:
        outcome = "\n" not in str(error) and len(str(error)) < 200
    assert outcome


def test_sample_files_equal_pillow_turned_upright_on_white():
    compared = 0
    for path in sorted(shared_file("media/formats").glob("*/*.*")):
        try:
            with PIL.Image.open(path) as picture:
                upright = ImageOps.exif_transpose(picture)
        except PIL.UnidentifiedImageError:
            continue
        if upright.mode == "I;16":
            upright = PIL.Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        white = PIL.Image.new("RGBA", upright.size, "white")
        expected = np.asarray(PIL.Image.alpha_composite(white, upright.convert("RGBA")))[..., :3]
        assert np.array_equal(read(path), expected), path.name
        compared += 1
    assert compared > 150


def test_samples_that_pillow_turns_down_are_read():
    formats = shared_file("media/formats")
    rgba_twin = read(formats / "tiff/hpredict_packbits.tiff").astype(int)
    assert abs(read(formats / "tiff/hpredict_cmyk.tiff") - rgba_twin).mean() < 3

    blossom = read(next(formats.glob("avif/plum-blossom*")), background=(0, 0, 255))
    assert blossom[5, 5].tolist() == [0, 0, 255]
    assert blossom[1024, 1024, 0] > 200

    portrait = open_image(formats / "heic/iphone_13_pro_max.HEIC", ACCESS)
    assert (portrait.width, portrait.height) == (3024, 4032)
