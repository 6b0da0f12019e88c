"""Finds a file's frames by reading its packets, since the counts and rates in headers are only hints."""

import os
from array import array
from dataclasses import dataclass

import av
import numpy as np
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob, read_at
from foveal.media.ffmpeg import fraction_of, frame_orientation
from foveal.media.formats import HEAD_BYTES, TRANSPORT_PACKET_BYTES
from foveal.media.limits import MediaLimits
from foveal.media.video.decoder import FRAGMENT_START, open_track, packets_of
from foveal.media.video.pictures import Pictures
from foveal.media.video.track import HOLE_SECONDS, Track

_MOST_REORDERED = 16  # frames that are stored after one that is shown later, and that a cut may take
_MOST_UNEVEN = 0.02  # of the steps from frame to frame, in a video whose rate is constant
_TAIL_BYTES = 1024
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
    notes: tuple[str, ...]
    size: tuple[int, int]
    """As shown. This and the orientation are of the first frame, which is the only one decoded."""
    orientation: int


def scan(blob: Blob, limits: MediaLimits) -> FrameIndex:
    """In a child process."""
    with open_track(blob, limits) as track:
        return _index_of(blob, track, limits)


def _index_of(blob: Blob, track: Track, limits: MediaLimits) -> FrameIndex:
    stream = track.stream
    stamps, keyframes = array("q"), array("q")
    opening: list[av.VideoFrame] = []
    walked = lost = 0
    last = (-(2**63), 0)
    is_vp8 = track.codec == "vp8"
    is_transport, decoded_at = track.format == "mpegts", -(2**63)
    is_last_lost = is_behind = False
    for walked, packet in enumerate(packets_of(track), 1):
        limits.check_frames_walked(walked)
        opening = opening or track.decode(packet)
        if (is_last_lost := packet.is_corrupt) or packet.pts is None:
            lost += 1
            continue
        if is_transport and packet.dts is not None:
            if packet.dts < decoded_at:
                # When streams are renumbered, FFmpeg keeps the old one's last packet until the file's end.
                if is_behind:  # its frames would be shuffled
                    raise MediaError("the video's clock jumps back; remux it, or use foveal watch")
                is_behind, lost = True, lost + 1
                continue
            is_behind, decoded_at = False, packet.dts
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        # Trimmed-off frames and VP8's hidden references are decoded but never shown.
        if not packet.is_discard and not (is_vp8 and not memoryview(packet)[0] & _VP8_SHOW_FRAME):
            stamps.append(packet.pts)
            last = max(last, (packet.pts, packet.duration or 0))

    opening = opening or track.decode(None)
    if not opening or opening[0].pts is None or opening[0].pts > last[0]:
        raise MediaError("the video has no frame that can be decoded")
    listed = np.unique(np.asarray(stamps, np.int64))
    shown = listed[listed >= opening[0].pts]
    is_unwritten = _ends_unwritten(blob, track)
    is_garbled = track.leaves_unread(blob.size) or _lacks_next_box(blob, track, walked)
    if _has_unread_fragment(blob, track) or (is_garbled and not is_unwritten):
        seconds = float((shown[-1] - shown[0]) * track.tick)
        raise MediaError(f"the video is damaged after {seconds:.1f} s, and the rest cannot be reached")
    is_cut = is_unwritten or is_last_lost or _is_cut(blob, track, walked)
    lost += len(listed) - len(shown) - (is_cut and is_last_lost)
    if is_cut and is_transport and len(shown) > 1:  # nothing tells whether its last packet is whole
        shown = shown[shown != stamps[-1]]
    # A GIF's frames are painted over one another, whatever they are marked as.
    keys = np.unique(np.asarray(() if track.codec == "gif" else keyframes, np.int64))
    times, fps, duration = _timing(stream, shown, last[1], lost + is_cut * _MOST_REORDERED)
    cut = (f"the file is unfinished or cut short, after {len(shown):,} frames",)
    notes, orientation = cut * is_cut + _hole_notes(times), frame_orientation(opening[0])
    size = Pictures(orientation, limits).size_of(opening[0], track.pixel_aspect)
    return FrameIndex(shown, keys, times, fps, duration, lost, notes, size, orientation)


def _hole_notes(times: NDArray[np.float64]) -> tuple[str, ...]:
    """A demuxer passes over damage without a word. Where frames come evenly, their times show it."""
    if not len(steps := np.diff(times)):
        return ()
    usual = np.median(steps)
    holes = np.flatnonzero(steps > max(HOLE_SECONDS, 4 * usual))
    if not len(holes) or np.mean(steps > 1.5 * usual) > _MOST_UNEVEN:
        return ()
    others = f", nor in {len(holes) - 1:,} more places" * (len(holes) > 1)
    return (f"the video has no frames from {times[holes[0]]:.1f} to {times[holes[0] + 1]:.1f} s{others}",)


def _timing(
    stream: av.VideoStream, stamps: NDArray[np.int64], last_frame_ticks: int, lost: int
) -> tuple[NDArray[np.float64], float | None, float | None]:
    """Times, rate and duration. A stated rate counts only if the stamps bear it out."""
    count, tick = len(stamps), fraction_of(stream.time_base)
    stated_rates = [fraction_of(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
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


def _has_unread_fragment(blob: Blob, track: Track) -> bool:
    """FFmpeg takes an MP4 file's damaged fragment for its end. A cut leaves at most one, without frames."""
    if track.format != "mov":
        return False
    with blob.open() as file:
        file.seek(track.reached)
        while len(block := file.read(2**20)) > len(FRAGMENT_START):
            if (found := block.find(FRAGMENT_START, 4) - 4) >= 0:
                index_end = file.tell() - len(block) + found + int.from_bytes(block[found : found + 4])
                return index_end + 16 < blob.size or FRAGMENT_START in block[found + 8 :]
            file.seek(-16 if len(block) == 2**20 else 0, os.SEEK_CUR)  # The mark may straddle two blocks.
    return False


def _lacks_next_box(blob: Blob, track: Track, walked: int) -> bool:
    """Whether much of a fragmented MP4 file is left, which does not begin with a box's length and name."""
    if track.format != "mov" or track.stream.frames >= walked or not track.is_far_from(blob.size):
        return False
    with blob.open() as file:
        return not read_at(file, track.reached + 4, 4).isalnum()


def _tail(blob: Blob) -> bytes:
    with blob.open() as file:
        return read_at(file, max(0, blob.size - _TAIL_BYTES), _TAIL_BYTES)


def _ends_unwritten(blob: Blob, track: Track) -> bool:
    """As a download does whose space was reserved."""
    return track.reached < blob.size - _TAIL_BYTES and not track.stream.frames and not any(_tail(blob))


def _is_cut(blob: Blob, track: Track, walked: int) -> bool:
    """MP4 lists every frame, Matroska states its length in bytes, and MPEG-TS has packets of one size."""
    if track.format == "mov":
        return len(track.stream.index_entries) > walked
    if track.format == "mpegts":
        return all(_tail(blob)[-188::-size][:3] != b"GGG" for size in TRANSPORT_PACKET_BYTES)
    if track.format == "gif":
        return not _tail(blob).rstrip(b"\0").endswith(b";")
    head = blob.read(HEAD_BYTES)
    _, found, rest = head.partition(_MATROSKA_SEGMENT)
    if not found or not rest:
        return False
    width = 9 - rest[0].bit_length()  # The first set bit marks how many bytes the number has.
    unknown = 2 ** (7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    # A recorder that could not seek back leaves it unknown.
    return bool(stated != unknown and len(head) - len(rest) + width + stated > blob.size)
