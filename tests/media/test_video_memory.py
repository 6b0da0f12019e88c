"""What taking a few frames costs does not depend on the clip's length."""

import sys

import pytest

from foveal.errors import MediaError
from foveal.media.limits import MediaLimits
from foveal.media.sources import MediaAccess
from foveal.media.video import open_video
from foveal.media.video.track import Track
from tests.support.decoders import in_this_process
from tests.support.media_fixtures import counter_clip, read_counter, repeated_clip

SCENE, TAKEN = 300, 16


@pytest.mark.parametrize("count", [300, 18_000])
@in_this_process()
def test_a_long_clip_decodes_and_holds_no_more_frames_than_a_short_one(count, monkeypatch):
    video = open_video(repeated_clip(counter_clip(SCENE), count // SCENE), MediaAccess())
    decoded, decode = [], Track.decode

    def watch(*arguments):
        for frame in decode(*arguments):
            decoded.append(frame)
            yield frame

    monkeypatch.setattr(Track, "decode", watch)
    indices = [index * (count - 1) // (TAKEN - 1) for index in range(TAKEN)]
    for index, pixels in zip(indices, video.decode(indices), strict=True):
        assert read_counter(pixels) == index % SCENE
        # Two references are the list's and the argument's.
        assert sum(sys.getrefcount(decoded[place]) > 2 for place in range(len(decoded))) <= 3
    assert video.frame_count == count
    assert TAKEN <= len(decoded) <= 30 * TAKEN  # each from its keyframe


@pytest.mark.parametrize(
    "kind",
    [
        {"codec": "libvpx-vp9", "container": "webm"},
        {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    ],
    ids=["webm", "fragmented"],
)
def test_the_scan_for_a_length_that_no_header_gives_has_a_budget(kind):
    clip = counter_clip(40, seekable=False, **kind)
    assert open_video(clip, MediaAccess(limits=MediaLimits(max_frames_walked=40))).frame_count == 40
    with pytest.raises(MediaError, match="max_frames_walked"):
        open_video(clip, MediaAccess(limits=MediaLimits(max_frames_walked=39)))
