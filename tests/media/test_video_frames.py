import base64
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch

from foveal.errors import MediaError
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from foveal.media.video import open_video
from tests.support.media_fixtures import card, counter_frame, image_bytes, read_counter

ACCESS = MediaAccess()
FRAMES = np.stack([counter_frame(number) for number in range(4)])
TENSOR = torch.from_numpy(FRAMES).permute(0, 3, 1, 2).float().contiguous()
JPEGS = [base64.b64encode(image_bytes(frame, "JPEG")).decode() for frame in FRAMES]
FORMS = {
    "array": FRAMES,
    "tensor": TENSOR,
    "mixed list": [FRAMES[0], TENSOR[1], PIL.Image.fromarray(FRAMES[2]), image_bytes(FRAMES[3])],
    "tuple": tuple(FRAMES),
    "no metadata": (FRAMES, None),
    "data URL": "data:video/jpeg;base64," + ",".join(JPEGS),
}


@pytest.mark.parametrize("form", FORMS)
def test_bare_frames_have_no_times(form):
    video = open_video(FORMS[form], ACCESS)
    assert (video.width, video.height, video.frame_count, video.source_frame_count) == (64, 48, 4, 4)
    assert (video.times, video.fps, video.duration, video.is_encoded) == (None, None, None, False)
    assert [read_counter(frame) for frame in video.decode([0, 1, 2, 3, 3])] == [0, 1, 2, 3, 3]
    with pytest.raises(MediaError, match="no times"):
        video.frames_at([0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("limit", "enough"), [("max_frames", 4), ("max_pixels", 64 * 48)])
def test_limits_hold_for_every_form(form, limit, enough):
    assert open_video(FORMS[form], MediaAccess(limits=MediaLimits(**{limit: enough}))).frame_count == 4
    with pytest.raises(MediaError, match=limit):
        open_video(FORMS[form], MediaAccess(limits=MediaLimits(**{limit: enough - 1})))


def test_a_pair_of_frames_is_not_frames_with_metadata():
    assert open_video((card(), card()), ACCESS).frame_count == 2


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
def test_metadata_places_frames_in_their_source(wrap):
    indices = torch.tensor([3, 30, 61, 89])
    metadata = wrap(fps=29.97, frames_indices=indices, total_num_frames=90.0, video_backend="decord")
    video = open_video((TENSOR, metadata), ACCESS)
    assert video.times.tolist() == [index / 29.97 for index in (3, 30, 61, 89)]
    assert (video.fps, video.duration, video.source_frame_count, video.notes) == (29.97, 90 / 29.97, 90, ())
    assert video.frames_at([0, 2, 61 / 29.97]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("metadata", "times", "duration", "note"),
    [
        ({"fps": 2}, [0, 0.5, 1, 1.5], 2, None),
        ({"duration": 8}, [0, 2, 4, 6], 8, None),
        ({"fps": 2, "duration": 2.2}, [0, 0.5, 1, 1.5], 2.2, None),
        ({"fps": 1, "total_num_frames": 10}, [0, 3, 6, 9], 10, "evenly spread"),
        ({"fps": 1, "speed": 2}, [0, 1, 2, 3], 4, "no effect: speed"),
        ({"fps": 10, "frames_indices": [600, 610, 620, 630]}, [60, 61, 62, 63], 64, None),
    ],
)
def test_partial_metadata_is_completed(metadata, times, duration, note):
    video = open_video((FRAMES, metadata), ACCESS)
    assert (video.times.tolist(), video.duration) == (times, duration)
    assert note in video.notes[0] if note else video.notes == ()


def test_indices_without_a_rate_are_noted():
    video = open_video((FRAMES, {"frames_indices": [0, 30, 60, 900]}), ACCESS)
    assert video.times is None
    assert "frames_indices has no effect" in video.notes[0]


def test_a_nearly_black_frame_is_not_mistaken_for_the_unit_range():
    frames = [torch.full((3, 8, 8), level) for level in (1.0, 200.0)]
    assert [frame.max() for frame in open_video(frames, ACCESS).decode([0, 1])] == [1, 200]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "no frames"),
        (FRAMES[:0], "no frames"),
        (FRAMES[0], "array must be frames x height"),
        (torch.from_numpy(FRAMES), "tensor must be frames x channels"),
        (TENSOR / 255, "multiply them by 255"),
        ([card(), card(), card(8, 8)], "frame 3: it is 8x8, but the first is 96x64"),
        ([card(), b"nonsense"], "frame 2: .*unknown format"),
        (["cat.jpg"], "frame 1: local files are not read"),
        ((FRAMES, {"fps": 0}), "fps must be positive"),
        ((FRAMES, {"fps": "fast"}), "fps is not a number"),
        ((FRAMES, {"frames_indices": [0, 1]}), "2 frames_indices for 4 frames"),
        ((FRAMES, {"frames_indices": [0, 2, 1, 3]}), "must ascend"),
        ((b"file", {"fps": 1}), "decoded frames only"),
        (card(), "not Image"),
    ],
)
def test_unfit_frames_are_refused(source, cause):
    with pytest.raises(MediaError, match=cause):
        open_video(source, ACCESS)


def test_digests_cover_pixels_order_and_times():
    timed = [(FRAMES, {"fps": 1, "frames_indices": [0, 1, middle, 9]}) for middle in (2, 3)]
    sources = [FRAMES, FRAMES[::-1], FRAMES[:3], (FRAMES, {"fps": 1}), (FRAMES, {"fps": 2}), *timed]
    assert len({open_video(source, ACCESS).digest() for source in sources}) == len(sources)
    assert open_video(TENSOR, ACCESS).digest() == open_video(FRAMES, ACCESS).digest()
