import io
import struct

import numpy as np
import PIL.Image
import pillow_heif
import pytest
from PIL import ImageCms

from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import image_bytes, noise
from tests.support.shared import shared_file

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")  # red is blue
RED = PIL.Image.new("RGB", (32, 32), (200, 30, 30))


def linear_grey():
    curve = b"curv" + struct.pack(">IIH2x", 0, 1, 256)
    body = SRGB[4:16] + b"GRAY" + SRGB[20:128] + struct.pack(">I4sII", 1, b"kTRC", 144, len(curve)) + curve
    return struct.pack(">I", len(body) + 4) + body


def read(source):
    return open_image(source, MediaAccess())


def colour(source):
    return pytest.approx(read(source).decode()[0, 0].tolist(), abs=3)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WebP", "AVIF"])
def test_a_profile_is_applied_in_a_file_and_in_a_pil_image(format):
    data = image_bytes(RED, format, icc_profile=SWAPPED)
    assert colour(data) == [30, 30, 200]
    assert colour(PIL.Image.open(io.BytesIO(data)).convert("RGB")) == [30, 30, 200]


def test_a_phone_s_profile_is_applied():
    pillow_heif.from_pillow(RED).save(file := io.BytesIO(), icc_profile=SWAPPED, quality=95)
    assert colour(file.getvalue()) == [30, 30, 200]


def test_palettes_and_transparency_are_kept():
    assert colour(image_bytes(RED.quantize(), icc_profile=SWAPPED)) == [30, 30, 200]
    assert colour(image_bytes(RED.quantize(), icc_profile=SWAPPED, transparency=0)) == [255, 255, 255]
    veiled = PIL.Image.new("RGBA", (4, 4), (200, 30, 30, 128))
    assert colour(image_bytes(veiled, icc_profile=SWAPPED)) == [142, 142, 227]


@pytest.mark.parametrize(("mode", "level"), [("L", 128), ("LA", (128, 255)), ("I;16", 2**15)])
def test_a_grey_profile_is_applied(mode, level):
    assert colour(image_bytes(PIL.Image.new(mode, (4, 4), level), icc_profile=linear_grey())) == [188] * 3


def test_srgb_changes_no_level():
    image = read(image_bytes(noise(64, 64), icc_profile=SRGB))
    assert np.array_equal(image.decode(), noise(64, 64))
    assert image.notes == ()


@pytest.mark.parametrize("profile", [b"junk", SWAPPED[:200], linear_grey()])
def test_a_profile_that_cannot_be_applied_gets_a_note(profile):
    image = read(image_bytes(RED, icc_profile=profile))
    assert np.array_equal(image.decode(), RED)
    assert "colour profile" in image.notes[0]


@pytest.mark.parametrize("name", ["AdobeCompat-v2", "DisplayP3-v4", "ProPhoto-v4", "CGATS001Compat-v2-micro"])
def test_the_sample_profiles_are_applied_as_by_pillow(name):
    profile = shared_file(f"faults/icc/{name}.icc").read_bytes()
    stored = RED.convert("CMYK" if name.startswith("CGATS") else "RGB")
    expected = ImageCms.profileToProfile(stored, io.BytesIO(profile), io.BytesIO(SRGB), outputMode="RGB")
    assert expected.getpixel((0, 0)) != (200, 30, 30)
    assert np.array_equal(read(image_bytes(stored, "TIFF", icc_profile=profile)).decode(), expected)


def test_a_picture_of_many_strips_is_converted_as_one_of_a_single_strip():
    levels = np.arange(256, dtype=np.uint8)[None]
    stored = np.random.default_rng(0).integers(0, 256, (700, 600), np.uint8)
    table, many = (
        read(image_bytes(PIL.Image.fromarray(each), icc_profile=linear_grey())).decode()
        for each in (levels, stored)
    )
    assert np.array_equal(many, table[0][stored])
    assert not np.array_equal(many[..., 0], stored)
