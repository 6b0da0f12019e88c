"""Finds a file's frames by reading its packets, since the counts and rates in headers are only hints."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.formats import HEAD_BYTES
from foveal.media.limits import DecodeClock, MediaLimits
from foveal.media.video.stream import decode_packet

_VP8_SHOW_FRAME = 0x10
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class Scan:
    stamps: NDArray[np.int64]
    """[frames] presentation times in ticks, strictly ascending."""
    keyframes: NDArray[np.int64]
    """The stamps at which decoding can start."""
    tick: Fraction
    last_frame_ticks: int
    """How long the last frame is shown; 0 if the file does not say."""
    lost: int
    """Frames that the file should hold and does not."""
    first_frame: av.VideoFrame
    """The only frame decoded: it tells the true size and the orientation."""


def packets_of(container: InputContainer, stream: av.VideoStream) -> Iterator["av.Packet[av.VideoStream]"]:
    """Ends where the file stops making sense."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except av.FFmpegError:
        return


def scan(blob: Blob, container: InputContainer, stream: av.VideoStream, limits: MediaLimits) -> Scan:
    clock = DecodeClock(limits)
    stamps, keyframes = array("q"), array("q")
    opening: list[av.VideoFrame] = []
    walked = lost = 0
    last = (-(2**63), 0)
    is_vp8 = stream.codec_context.name == "vp8"
    for walked, packet in enumerate(packets_of(container, stream), 1):
        limits.check_frames_walked(walked)
        clock.check()
        opening = opening or decode_packet(stream, packet)
        if packet.is_corrupt or packet.pts is None:
            lost += 1
            continue
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        # Trimmed-off frames and VP8's hidden references are decoded but never shown.
        if not packet.is_discard and not (is_vp8 and not memoryview(packet)[0] & _VP8_SHOW_FRAME):
            stamps.append(packet.pts)
            last = max(last, (packet.pts, packet.duration or 0))

    opening = opening or decode_packet(stream, None)
    if not opening or opening[0].pts is None or opening[0].pts > last[0] or not stream.time_base:
        raise MediaError("the video has no frame that can be decoded")
    listed = np.unique(np.asarray(stamps, np.int64))
    shown = listed[listed >= opening[0].pts]
    lost += len(listed) - len(shown) + _frames_cut_off(blob, container, stream, walked)
    keys = np.unique(np.asarray(keyframes, np.int64))
    return Scan(shown, keys, Fraction(stream.time_base), last[1], lost, opening[0])


def _frames_cut_off(blob: Blob, container: InputContainer, stream: av.VideoStream, walked: int) -> int:
    """MP4 lists every frame. Matroska states only its length in bytes, which gives an estimate."""
    if container.format.name.startswith("mov"):
        return max(0, len(stream.index_entries) - walked)
    if not container.format.name.startswith("matroska"):
        return 0
    _, found, rest = blob.read(HEAD_BYTES).partition(_MATROSKA_SEGMENT)
    if not found or not rest:
        return 0
    width = 9 - rest[0].bit_length()  # The first set bit marks how many bytes the number has.
    unknown = 2 ** (7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    if stated == unknown:  # Written by a recorder that could not seek back.
        return 0
    missing = HEAD_BYTES - len(rest) + width + stated - blob.size
    return max(0, -(-walked * missing // blob.size))
