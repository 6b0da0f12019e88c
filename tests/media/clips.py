"""Clips of every codec and container whose frames show their own numbers."""

import io
from functools import cache

import av

from foveal.media.sources import MediaAccess
from tests.support.media_fixtures import (
    counter_clip,
    read_counter,
)

ACCESS = MediaAccess(any_local_file=True)
KINDS = {
    "h264": {},
    "mov": {"container": "mov"},
    "mkv": {"container": "matroska"},
    "fragmented": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}, "seekable": False},
    "ts": {"container": "mpegts"},
    "mpeg2": {"container": "mpegts", "codec": "mpeg2video"},
    "one keyframe": {"keyframe_interval": 1000},
    "hevc 10-bit": {"codec": "libx265", "pixel_format": "yuv420p10le"},
    "vp8": {"codec": "libvpx", "container": "webm"},
    "vp9": {"codec": "libvpx-vp9", "container": "webm"},
    "live webm": {"codec": "libvpx-vp9", "container": "webm", "seekable": False},
    "av1": {"codec": "libsvtav1", "height": 64},
    "mpeg4": {"codec": "mpeg4"},
    "mjpeg": {"codec": "mjpeg", "pixel_format": "yuvj420p", "container": "mov"},
    "prores": {"codec": "prores", "pixel_format": "yuv422p10le", "container": "mov"},
    "gif": {"codec": "gif", "pixel_format": "rgb8", "container": "gif"},
}


@cache
def clip_of(kind):
    return counter_clip(100, **KINDS[kind])


def numbers(video, indices=None):
    return [read_counter(f) for f in video.decode(range(video.frame_count) if indices is None else indices)]


def remuxed(data, path, *, shift=0, skip=0, **muxer_options):
    """Through a real file, since moving the index to the front makes the muxer read its output back."""
    with av.open(io.BytesIO(data)) as source, av.open(path, "w", "mp4", options=muxer_options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][skip:]:
            ticks = round(shift / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            output.mux(packet)
    return path.read_bytes()
