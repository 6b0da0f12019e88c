"""Two ways through a video stream: leaping to chosen frames, and decoding every one."""

from collections.abc import Iterable, Iterator, Sequence

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from foveal.media.limits import DecodeClock
from foveal.media.video.scan import packets_of
from foveal.media.video.stream import decode_packet

_FRAMES_WORTH_A_SEEK = 8
"""A seek discards the frames that the decoder has in flight, so a short gap is cheaper to walk."""


def every_frame(
    container: InputContainer, stream: av.VideoStream, clock: DecodeClock
) -> Iterator[av.VideoFrame]:
    """On one thread, so that a damaged packet costs only its own frame."""
    stream.codec_context.thread_count = 1
    for packet in packets_of(container, stream):
        clock.check()
        yield from decode_packet(stream, packet)
    yield from decode_packet(stream, None)


def leap_to_frames(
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


def _packets_from(
    keyframe: int, container: InputContainer, stream: av.VideoStream
) -> Iterator["av.Packet[av.VideoStream]"]:
    try:
        container.seek(keyframe, stream=stream)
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
    packets: Iterable["av.Packet[av.VideoStream]"],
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
