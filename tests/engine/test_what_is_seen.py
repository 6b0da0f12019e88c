"""Awkward media, from the request to the pixels that the tower is given."""

from unittest import mock

import numpy as np
import PIL.Image
import pytest

from foveal import LLM
from tests.support.engines import greedy, runner_of, user
from tests.support.media_fixtures import (
    UPRIGHT_CORNERS,
    card,
    card_clip,
    corners,
    counter_clip,
    image_bytes,
    read_counter,
)
from tests.support.qwen import save_qwen_vl


@pytest.fixture(scope="module")
def tiled(tiny_smolvlm):
    return LLM(tiny_smolvlm)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Keeps a picture's shape, so that its grid shows which way up it was measured."""
    return LLM(save_qwen_vl(tmp_path_factory.mktemp("qwen"), "2.5"))


def seen(llm, part):
    """The frames that the tower is given, and the report."""
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    encoder = runner_of(llm).encoder
    with mock.patch.object(encoder, "_compute", wraps=encoder._compute) as compute:
        [output] = llm.chat(user(part), greedy(1))
    units = [unit for call in compute.call_args_list for unit in call.args[0]]
    return [frame for unit in units for frame in unit.pixels], output.media[0]


def test_a_photo_is_turned_before_its_tokens_are_counted(whole):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = image_bytes(card().rotate(90, expand=True).convert("CMYK"), "JPEG", exif=exif)
    [pixels], report = seen(whole, {"image": sideways})
    assert (corners(pixels), pixels.shape, report.grids) == (UPRIGHT_CORNERS, (56, 84, 3), ((2, 3),))


@pytest.mark.parametrize(("rotation", "grid"), [(90, (3, 2)), (180, (2, 3)), (270, (3, 2))])
def test_a_clip_is_turned_before_its_grid_is_chosen(whole, rotation, grid):
    part = {"video": card_clip(2, rotation=rotation), "min_pixels": 56 * 56, "max_pixels": 96 * 64}
    (first, _), report = seen(whole, part)
    assert (corners(first), report.grids) == (corners(np.rot90(card(), rotation // 90)), (grid,))


@pytest.mark.parametrize("size", [(1, 1), (26, 28), (257, 27), (4096, 18)], ids=str)
def test_tiny_pictures_and_strips_fill_whole_tiles(tiled, size):
    tiles, report = seen(tiled, PIL.Image.new("RGB", size, (9, 90, 200)))
    assert report.source_size == size
    assert np.array_equal(np.unique(tiles, axis=0), np.full((1, 32, 32, 3), (9, 90, 200)))


def test_a_clip_with_one_keyframe_gives_distinct_frames(tiled):
    frames, report = seen(tiled, {"video": counter_clip(200, keyframe_interval=1000), "num_frames": 8})
    numbers = [0, 28, 56, 85, 113, 142, 170, 199]
    assert list(map(read_counter, frames)) == numbers
    assert report.frame_times == pytest.approx([number / 10 for number in numbers])
