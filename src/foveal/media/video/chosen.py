"""Decodes the chosen frames of a file, in a child process."""

from collections.abc import Generator, Iterator

import av
import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.limits import MediaLimits
from foveal.media.pixels import Colour, Pixels, fitted
from foveal.media.video.decoder import every_frame, open_track, seek_frames
from foveal.media.video.index import FrameIndex
from foveal.media.video.pictures import Pictures
from foveal.media.video.track import Track

_BYTES_PER_PIXEL = 192  # of all the deep frames that a decoder holds when it has 16 threads


class Undecodable(MediaError):
    sound: NDArray[np.bool_]
    """[frames] whether each can be decoded."""


def chosen_frames(
    blob: Blob, index: FrameIndex, chosen: list[int], limits: MediaLimits, background: Colour
) -> Generator[Pixels]:
    pictures, done = Pictures(index.orientation, limits, background), 0

    def shown(frame: av.VideoFrame, track: Track) -> Pixels:
        """Recordings of calls and windows change size midway."""
        return fitted(pictures.of(frame, track.pixel_aspect), index.size)

    with open_track(blob, limits) as track:
        if index.size[0] * index.size[1] * _BYTES_PER_PIXEL > limits.max_decode_bytes:
            track.decoder.thread_count = 2
        for frame in seek_frames(track, index.stamps, index.keyframes, chosen):
            yield shown(frame, track)
            done += 1
    if done < len(chosen):
        with open_track(blob, limits) as track:
            for frame in _without_seeking(track, index.stamps, chosen[done:]):
                yield shown(frame, track)


def _without_seeking(track: Track, stamps: NDArray[np.int64], chosen: list[int]) -> Iterator[av.VideoFrame]:
    """Tells a misleading index from real damage, and finds all damage so that one new plan suffices."""
    pending, sound = stamps[chosen[::-1]].tolist(), np.zeros(len(stamps), bool)
    for frame in every_frame(track):
        while pending[-1] == frame.pts:
            yield frame
            pending.pop()
            if not pending:
                return
        if frame.pts is not None:
            place = np.searchsorted(stamps, frame.pts)
            sound[place : place + 1] |= stamps[place : place + 1] == frame.pts
    sound[np.searchsorted(stamps, pending[-1])] = False  # It may have come out of order.
    error = Undecodable("a chosen frame cannot be decoded")
    error.sound = sound
    raise error
