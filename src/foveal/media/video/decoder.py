"""Opens a file's video stream, and decodes it: by seeking to chosen frames, or from end to end."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, TypeAlias

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob, start_of
from foveal.media.errors import blaming_input
from foveal.media.ffmpeg import decoder_options, open_container
from foveal.media.formats import HEAD_BYTES, VIDEO_FORMATS, require_format
from foveal.media.limits import DecodeClock, MediaLimits

Packet: TypeAlias = "av.Packet[av.VideoStream]"

_DEMUXERS = {"MP4/MOV": "mov", "MKV/WebM": "matroska", "MPEG-TS": "mpegts", "GIF": "gif"}
_CODEC_NAMES = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg2video": "MPEG-2",
    "mpeg4": "MPEG-4",
    "mjpeg": "Motion JPEG",
    "prores": "ProRes",
    "gif": "GIF",
}
_FRAGMENT_INDEX_BYTES = 2**16
_OF_MP4 = " (one that is still being written must be fragmented)"
_FRAMES_WORTH_A_SEEK = 8  # a seek discards the frames in flight, so a short gap is cheaper to decode


@contextmanager
def open_stream(blob: Blob, limits: MediaLimits) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    name = require_format(blob.read(HEAD_BYTES), VIDEO_FORMATS)
    with (
        blaming_input(f"cannot read the {name} video{_OF_MP4 if name == 'MP4/MOV' else ''}"),
        blob.open() as file,
        open_container(
            _whole_fragments(file, blob.size) if name == "MP4/MOV" else file,
            _DEMUXERS[name],
            tuple(_CODEC_NAMES),
            limits,
        ) as container,
    ):
        yield container, video_stream(container, limits)


def _whole_fragments(file: BinaryIO, size: int) -> BinaryIO:
    """FFmpeg refuses an MP4 file that ends within the index of a fragment."""
    file.seek(start := max(0, size - _FRAGMENT_INDEX_BYTES))
    tail = file.read()
    found = tail.rfind(b"moof\0\0\0\x10mfhd") - 4  # where it states its length
    is_cut = found >= 0 and found + int.from_bytes(tail[found : found + 4]) > len(tail)
    return start_of(file, start + found) if is_cut else file


def video_stream(container: InputContainer, limits: MediaLimits, *other_codecs: str) -> av.VideoStream:
    moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not moving:
        raise MediaError("the file has no video stream")
    stream = next((s for s in moving if s.disposition & Disposition.default), moving[0])
    codec = "unknown" if stream.codec_context is None else stream.codec_context.name
    if codec not in (*_CODEC_NAMES, *other_codecs):
        raise MediaError(f"the video's codec is {codec}; expected one of {', '.join(_CODEC_NAMES.values())}")
    if stream.width and stream.height:
        limits.check_pixels(stream.width, stream.height)
    stream.codec_context.options = decoder_options(limits)
    return stream


def packets_of(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    """Ends where the file stops making sense."""
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except av.FFmpegError:
        return


def decode_packet(stream: av.VideoStream, packet: "Packet | None") -> list[av.VideoFrame]:
    """The sound frames that `packet` releases; None releases the rest. Damage shows as missing frames."""
    if packet is not None and (packet.is_corrupt or not packet.size):
        return []
    try:
        return [frame for frame in stream.codec_context.decode(packet) if not frame.is_corrupt]
    except MemoryError:  # which says nothing about the packet
        raise
    except av.FFmpegError:
        return []


def every_frame(
    container: InputContainer, stream: av.VideoStream, clock: DecodeClock
) -> Iterator[av.VideoFrame]:
    """On one thread, so that a damaged packet costs only its own frame."""
    stream.codec_context.thread_count = 1
    for packet in packets_of(container, stream):
        clock.check()
        yield from decode_packet(stream, packet)
    yield from decode_packet(stream, None)


def seek_frames(
    container: InputContainer,
    stream: av.VideoStream,
    stamps: NDArray[np.int64],
    keyframes: NDArray[np.int64],
    indices: Sequence[int],
    clock: DecodeClock,
) -> Iterator[av.VideoFrame]:
    """The frames at `indices`, which ascend. It stops early at the first one that it does not find."""
    stream.codec_context.thread_type = "AUTO"
    wanted = {int(stamps[index]) for index in indices}
    frames = _decode_for(wanted, stream, packets_of(container, stream), clock)
    frame, position = None, 0
    for index in indices:
        stamp = int(stamps[index])
        earlier_keys = keyframes[: np.searchsorted(keyframes, stamp, side="right")]
        if len(earlier_keys) and np.searchsorted(stamps, earlier_keys[-1]) > position + _FRAMES_WORTH_A_SEEK:
            frames = _decode_for(
                wanted, stream, _packets_from(int(earlier_keys[-1]), container, stream), clock
            )
        if frame is None or frame.pts != stamp:
            frame = next((f for f in frames if f.pts is not None and f.pts >= stamp), None)
        if frame is None or frame.pts != stamp:
            return
        position = index
        yield frame


def _packets_from(keyframe: int, container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    try:
        # MPEG-TS has no index, and is searched by the time of decoding, which is earlier.
        early = int(1 / stream.time_base) if container.format.name == "mpegts" and stream.time_base else 0
        container.seek(keyframe - early, stream=stream)
    except av.FFmpegError:
        return
    packets = packets_of(container, stream)
    for packet in packets:  # A seek may land early.
        if packet.is_keyframe and packet.pts is not None and packet.pts >= keyframe:
            yield packet
            yield from packets


def _decode_for(
    wanted: set[int],
    stream: av.VideoStream,
    packets: Iterable[Packet],
    clock: DecodeClock,
) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    can_skip = decoder.name == "h264"  # HEVC's "non-reference" frames may still serve a higher layer.
    for packet in packets:
        clock.check()
        if can_skip:
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield from decode_packet(stream, packet)
    yield from decode_packet(stream, None)
