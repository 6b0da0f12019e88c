"""HDR and wide colours, which a file names by number. Each picture is made from known sRGB colours."""

import io
import struct
import zlib

import av
import numpy as np
import PIL.Image
import pillow_heif
import pytest
from PIL import ImageCms

from foveal.media.image import open_image
from foveal.media.sources import MediaAccess
from foveal.media.video import open_video
from tests.support.media_fixtures import clip_bytes, image_bytes

PQ, HLG, SRGB = 16, 18, 13
COLOURS = np.array([[0] * 3, [64] * 3, [128] * 3, [200] * 3, [200, 60, 60], [70, 190, 70], [60, 60, 200]])
BRIGHT_NITS = (203, 400, 1000)  # paper, and two highlights
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])  # BT.2087


def patches(transfer):
    """The colours and then the bright greys, each 16 pixels square, as signals for BT.2020's primaries."""
    light = np.where(COLOURS <= 10, COLOURS / 255 / 12.92, ((COLOURS / 255 + 0.055) / 1.055) ** 2.4)
    nits = np.concatenate([light @ TO_BT2020.T * 203, np.repeat(BRIGHT_NITS, 3).reshape(3, 3)])
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif transfer == HLG:
        scene = nits / 1000 * (nits @ [[0.2627], [0.678], [0.0593]] / 1000).clip(1e-9) ** (-1 / 6)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    else:
        signal = 1.055 * (nits / 203) ** (1 / 2.4) - 0.055
    return (signal.clip(0, 1) * 255).round().astype(np.uint8)[None].repeat(16, 0).repeat(16, 1)


def assert_shown_as_made(pixels, transfer, steps=1):
    """`steps` of the 8-bit signal are lost in storing it: one to rounding, and one more to a codec's YUV."""
    *shown, paper, bright, brightest = pixels[8, 8::16].astype(int)
    assert np.abs(shown - COLOURS).max() <= 6 * steps  # In a strong colour, a step of PQ is 6 levels.
    if transfer == SRGB:
        assert paper.min() >= 254
    else:
        assert 235 <= paper.min() <= paper.max() < bright.min() <= bright.max() < brightest.min()


def read(source):
    image = open_image(source, MediaAccess())
    assert image.notes == ()
    return image.decode()


@pytest.mark.parametrize("transfer", [PQ, HLG, SRGB])
def test_video(transfer):
    options = {
        "codec": "libx265",
        "pixel_format": "yuv420p10le",
        "container": "mov",
        "colours": (9, transfer),
    }
    video = open_video(clip_bytes([patches(transfer).repeat(4, 0)] * 5, **options), MediaAccess())
    assert video.notes == ()
    assert_shown_as_made(next(video.decode([1])), transfer)


@pytest.mark.parametrize("transfer", [PQ, HLG, SRGB])
def test_heic_as_a_file_and_as_a_pil_image(transfer):
    deep = patches(transfer).astype("<u2") * 257
    names = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", deep.shape[1::-1], deep.tobytes()).save(
        file := io.BytesIO(), quality=100, chroma=444, save_nclx_profile=True, full_range_flag=1, **names
    )
    assert_shown_as_made(read(file.getvalue()), transfer)
    assert_shown_as_made(read(pillow_heif.open_heif(file).to_pillow()), transfer)


def test_avif():
    data = image_bytes(patches(PQ), "AVIF", quality=100, subsampling="4:4:4")
    assert_shown_as_made(read(data.replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0\x10")), PQ, steps=2)


def test_png():
    data, chunk = image_bytes(patches(HLG)), b"cICP" + bytes([9, HLG, 0, 1])
    named = data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]
    assert_shown_as_made(read(named), HLG)


def test_a_profile_that_names_hdr():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tag = struct.pack(">4sII", b"cicp", len(profile), 12)
    start = profile.index(b"cprt")
    profile = profile[4:start] + tag + profile[start + 12 :] + b"cicp" + bytes([0, 0, 0, 0, 9, PQ, 0, 1])
    pillow_heif.from_pillow(PIL.Image.fromarray(patches(PQ))).save(
        file := io.BytesIO(),
        quality=100,
        chroma=444,
        icc_profile=struct.pack(">I", len(profile) + 4) + profile,
    )
    assert_shown_as_made(read(file.getvalue()), PQ)


@pytest.mark.slow
@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_all_but_the_highlights_are_as_swscale_makes_them(transfer):
    clip = clip_bytes([patches(transfer)], pixel_format="yuv444p10le", colours=(9, transfer))
    with av.open(io.BytesIO(clip)) as container:
        frame = next(container.decode(video=0)).reformat(format="rgb48le")
    theirs = frame.reformat(format="rgb24", dst_color_trc=SRGB, dst_color_primaries=1).to_ndarray()
    ours = next(open_video(clip, MediaAccess()).decode([0]))
    assert np.abs(ours.astype(int) - theirs)[8, 8 : 16 * len(COLOURS) : 16].max() <= 6
