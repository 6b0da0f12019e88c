"""Opens a file's video stream, and decodes it: by seeking to chosen frames, or from end to end."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from foveal.media.blobs import Blob, start_of
from foveal.media.errors import blaming_input
from foveal.media.ffmpeg import open_container
from foveal.media.formats import HEAD_BYTES, VIDEO_FORMATS, require_format
from foveal.media.limits import MediaLimits
from foveal.media.video.track import CODEC_NAMES, Packet, Track

_DEMUXERS = {"MP4/MOV": "mov", "MKV/WebM": "matroska", "MPEG-TS": "mpegts", "GIF": "gif"}
FRAGMENT_START = b"moof\0\0\0\x10mfhd"  # after the length of its index
_FRAGMENT_INDEX_BYTES = 2**16
_OF_MP4 = " (one that is still being written must be fragmented)"
_FRAMES_WORTH_A_SEEK = 8  # a seek discards the frames in flight, so a short gap is cheaper to decode


@contextmanager
def open_track(blob: Blob, limits: MediaLimits) -> Iterator[Track]:
    name = require_format(blob.read(HEAD_BYTES), VIDEO_FORMATS)
    with (
        blaming_input(f"cannot read the {name} video{_OF_MP4 if name == 'MP4/MOV' else ''}"),
        blob.open() as file,
        open_container(
            _whole_fragments(file, blob.size) if name == "MP4/MOV" else file,
            _DEMUXERS[name],
            tuple(CODEC_NAMES),
            limits,
        ) as container,
    ):
        yield Track(container, limits)


def _whole_fragments(file: BinaryIO, size: int) -> BinaryIO:
    """FFmpeg refuses an MP4 file that ends within the index of a fragment."""
    file.seek(start := max(0, size - _FRAGMENT_INDEX_BYTES))
    tail = file.read()
    found = tail.rfind(FRAGMENT_START) - 4  # where it states its length
    is_cut = found >= 0 and found + int.from_bytes(tail[found : found + 4]) > len(tail)
    return start_of(file, start + found) if is_cut else file


def every_frame(track: Track) -> Iterator[av.VideoFrame]:
    """On one thread, so that a damaged packet costs only its own frame."""
    track.decoder.thread_count = 1
    for packet in packets_of(track):
        yield from track.decode(packet)
    yield from track.decode(None)


def seek_frames(
    track: Track,
    stamps: NDArray[np.int64],
    keyframes: NDArray[np.int64],
    indices: Sequence[int],
) -> Iterator[av.VideoFrame]:
    """The frames at `indices`, which ascend. It stops early at the first one that it does not find."""
    track.decoder.thread_type = "AUTO"
    wanted = {int(stamps[index]) for index in indices}
    frames = _decode_for(wanted, track, packets_of(track))
    frame, position = None, 0
    for index in indices:
        stamp = int(stamps[index])
        earlier_keys = keyframes[: np.searchsorted(keyframes, stamp, side="right")]
        if len(earlier_keys) and np.searchsorted(stamps, earlier_keys[-1]) > position + _FRAMES_WORTH_A_SEEK:
            frames = _decode_for(wanted, track, _packets_from(int(earlier_keys[-1]), track))
        if frame is None or frame.pts != stamp:
            frame = next((f for f in frames if f.pts is not None and f.pts >= stamp), None)
        if frame is None or frame.pts != stamp:
            return
        position = index
        yield frame


def packets_of(track: Track) -> Iterator[Packet]:
    """Ends where the file stops making sense for good."""
    with suppress(av.FFmpegError):
        yield from track.packets()


def _packets_from(keyframe: int, track: Track) -> Iterator[Packet]:
    # MPEG-TS has no index, and is searched by the time of decoding, which is earlier.
    early = int(1 / track.tick) if track.format == "mpegts" else 0
    try:
        track.container.seek(keyframe - early, stream=track.stream)
    except av.FFmpegError:
        return
    track.decoder.flush_buffers()
    packets = packets_of(track)
    for packet in packets:  # A seek may land early.
        if packet.is_keyframe and packet.pts is not None and packet.pts >= keyframe:
            yield packet
            yield from packets


def _decode_for(wanted: set[int], track: Track, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
    can_skip = track.decoder.name == "h264"  # HEVC's "non-reference" frames may still serve a higher layer.
    for packet in packets:
        if can_skip:
            track.decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from track.decode(packet)
    yield from track.decode(None)
