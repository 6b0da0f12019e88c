"""Finds a file's frames by reading its packets, since the counts and rates in headers are only hints."""

from array import array
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.formats import HEAD_BYTES, TRANSPORT_PACKET_BYTES
from foveal.media.limits import DecodeClock, MediaLimits
from foveal.media.video.decoder import decode_packet, packets_of

_MOST_REORDERED = 16  # frames that are stored after one that is shown later, and that a cut may take
_VP8_SHOW_FRAME = 0x10
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class FrameIndex:
    stamps: NDArray[np.int64]
    """[frames] presentation times in ticks, strictly ascending."""
    keyframes: NDArray[np.int64]
    """The stamps at which decoding can start."""
    times: NDArray[np.float64]
    """[frames] seconds from the first."""
    fps: float | None
    duration: float | None
    lost: int
    """Frames before its end that the file should hold and does not."""
    is_cut: bool
    first_frame: av.VideoFrame
    """The only frame decoded: it tells the true size and the orientation."""


def scan(blob: Blob, container: InputContainer, stream: av.VideoStream, limits: MediaLimits) -> FrameIndex:
    clock = DecodeClock(limits)
    stamps, keyframes = array("q"), array("q")
    opening: list[av.VideoFrame] = []
    walked = lost = 0
    last = (-(2**63), 0)
    is_vp8 = stream.codec_context.name == "vp8"
    is_transport, is_last_lost, decoded_at = container.format.name == "mpegts", False, -(2**63)
    for walked, packet in enumerate(packets_of(container, stream), 1):
        limits.check_frames_walked(walked)
        clock.check()
        opening = opening or decode_packet(stream, packet)
        if (is_last_lost := packet.is_corrupt) or packet.pts is None:
            lost += 1
            continue
        if is_transport and packet.dts is not None:
            if packet.dts < decoded_at:  # its frames would be shuffled
                raise MediaError("the video's clock jumps back; remux it, or use foveal watch")
            decoded_at = packet.dts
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
    is_cut = _is_cut(blob, container, stream, walked) or (is_last_lost and not is_transport)
    lost += len(listed) - len(shown) - (is_cut and is_last_lost)
    if is_cut and is_transport and len(shown) > 1:  # nothing tells whether its last packet is whole
        shown = shown[shown != stamps[-1]]
    keys = np.unique(np.asarray(keyframes, np.int64))
    timing = _timing(stream, shown, last[1], lost + is_cut * _MOST_REORDERED)
    return FrameIndex(shown, keys, *timing, lost, is_cut, opening[0])


def _timing(
    stream: av.VideoStream, stamps: NDArray[np.int64], last_frame_ticks: int, lost: int
) -> tuple[NDArray[np.float64], float | None, float | None]:
    """Times, rate and duration. A stated rate counts only if the stamps bear it out."""
    count, tick = len(stamps), Fraction(stream.time_base or 0)
    stated_rates = [Fraction(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    times = (stamps - stamps[0]).astype(np.float64) * tick.numerator / tick.denominator
    span = int(stamps[-1] - stamps[0]) * tick
    measured = [(count - 1) / span] if span else []
    for rate in map(float, [*stated_rates, *measured]):
        # Containers round stamps to their tick, Matroska to a millisecond; a constant rate undoes that.
        slots = np.rint(times * rate)
        fills_slots = slots[-1] < count + lost and (np.diff(slots) > 0).all()
        if fills_slots and np.abs(slots / rate - times).max() <= min(float(tick), 0.25 / rate):
            return slots / rate, rate, float(slots[-1] + 1) / rate

    last_frame = last_frame_ticks * tick or span / max(1, count - 1)
    duration = float(span + last_frame)
    return (times, count / duration, duration) if duration else (times, None, None)


def _is_cut(blob: Blob, container: InputContainer, stream: av.VideoStream, walked: int) -> bool:
    """MP4 lists every frame, Matroska states its length in bytes, and MPEG-TS has packets of one size."""
    if container.format.name.startswith("mov"):
        return len(stream.index_entries) > walked
    if container.format.name == "mpegts":
        return all(blob.size % size for size in TRANSPORT_PACKET_BYTES)
    if not container.format.name.startswith("matroska"):
        return False
    head = blob.read(HEAD_BYTES)
    _, found, rest = head.partition(_MATROSKA_SEGMENT)
    if not found or not rest:
        return False
    width = 9 - rest[0].bit_length()  # The first set bit marks how many bytes the number has.
    unknown = 2 ** (7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    # A recorder that could not seek back leaves it unknown.
    return bool(stated != unknown and len(head) - len(rest) + width + stated > blob.size)
