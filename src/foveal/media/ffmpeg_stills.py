"""A second decoder for the TIFF and AVIF files that Pillow turns down."""

from typing import BinaryIO

import av
import PIL.Image

from foveal.media.ffmpeg import decoder_options, frame_orientation, frame_samples, open_container
from foveal.media.limits import MediaLimits
from foveal.media.orientation import turn_upright

_READERS = {"TIFF": ("tiff_pipe", ("tiff",)), "AVIF": ("mov", ("libdav1d",))}


def decode_still(file: BinaryIO, format_name: str, limits: MediaLimits) -> PIL.Image.Image | None:
    """The upright picture, or None unless the file is one picture with at most an alpha plane."""
    demuxer, decoders = _READERS[format_name]
    try:
        with open_container(file, demuxer, decoders, limits) as container:
            streams = container.streams.video
            if not 1 <= len(streams) <= 2:
                return None
            for stream in streams:
                if stream.codec_context is None or stream.codec_context.name not in decoders:
                    return None
                if not stream.width or stream.frames > 1:
                    return None
                limits.check_pixels(stream.width, stream.height)
                stream.codec_context.options = decoder_options(limits)
            frames = {p.stream.index: frame for p in container.demux(streams) for frame in p.decode()}
    except av.FFmpegError:
        return None
    if len(frames) != len(streams):
        return None
    colour, *others = (frames[index] for index in sorted(frames))
    picture = PIL.Image.fromarray(frame_samples(colour, "rgba"))
    for alpha in others:
        if not alpha.format.name.startswith("gray") or (alpha.width, alpha.height) != picture.size:
            return None
        picture.putalpha(PIL.Image.fromarray(frame_samples(alpha, "gray")))
    return turn_upright(picture, frame_orientation(colour))
