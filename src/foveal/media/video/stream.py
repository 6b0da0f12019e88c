"""Opens the video stream of an allowed container, in an allowed codec."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Disposition

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.errors import blaming_input
from foveal.media.ffmpeg import decoder_options, open_container
from foveal.media.formats import HEAD_BYTES, VIDEO_FORMATS, require_format
from foveal.media.limits import MediaLimits

_DEMUXERS = {"MP4/MOV": "mov", "MKV/WebM": "matroska", "GIF": "gif"}
_CODEC_NAMES = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4",
    "mjpeg": "Motion JPEG",
    "prores": "ProRes",
    "gif": "GIF",
}


@contextmanager
def open_stream(blob: Blob, limits: MediaLimits) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    name = require_format(blob.read(HEAD_BYTES), VIDEO_FORMATS)
    with (
        blaming_input(f"cannot read the {name} video"),
        blob.open() as file,
        open_container(file, _DEMUXERS[name], tuple(_CODEC_NAMES), limits) as container,
    ):
        moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not moving:
            raise MediaError("the file has no video stream")
        stream = next((s for s in moving if s.disposition & Disposition.default), moving[0])
        codec = "unknown" if stream.codec_context is None else stream.codec_context.name
        if codec not in _CODEC_NAMES:
            raise MediaError(
                f"the video's codec is {codec}; expected one of {', '.join(_CODEC_NAMES.values())}"
            )
        if stream.width and stream.height:
            limits.check_pixels(stream.width, stream.height)
        stream.codec_context.options = decoder_options(limits)
        yield container, stream


def decode_packet(stream: av.VideoStream, packet: "av.Packet[av.VideoStream] | None") -> list[av.VideoFrame]:
    """The sound frames that `packet` releases; None releases the rest. Damage shows as missing frames."""
    if packet is not None and (packet.is_corrupt or not packet.size):
        return []
    try:
        return [frame for frame in stream.codec_context.decode(packet) if not frame.is_corrupt]
    except av.FFmpegError:
        return []
