"""The one place where FFmpeg is given input. Import it only when needed: it loads PyAV."""

import struct
import warnings
from fractions import Fraction
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np
import PIL.Image
from av.container import InputContainer
from av.filter import Graph
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.blobs import Blob
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, turn_upright

DEMUXER_OPTIONS = {"merge_pmt_versions": "1"}  # MPEG-TS goes on after its encoder has renumbered its streams
_STILL_READERS = {"TIFF": ("tiff_pipe", ("tiff",)), "AVIF": ("mov", ("libdav1d",))}

# Options are given before the format is known, so each demuxer leaves those of the others unused.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=r"foveal\.")


def open_container(
    file: BinaryIO, demuxer: str, decoders: tuple[str, ...], limits: MediaLimits
) -> InputContainer:
    """FFmpeg runs only the named demuxer and decoders, and can open nothing besides `file`."""
    file.seek(0)
    return av.open(
        file,
        "r",
        format=demuxer,
        options=decoder_options(limits),
        container_options=DEMUXER_OPTIONS
        | {"protocol_whitelist": "none", "codec_whitelist": ",".join(decoders)},
        io_open=_refuse_to_open,
    )


def decoder_options(limits: MediaLimits) -> dict[str, Any]:
    """A backstop against headers that understate the size. It is loose, since FFmpeg counts padding."""
    return {"max_pixels": str(min(2 * limits.max_pixels + 2**20, 2**31 - 1))}


def fraction_of(ratio: av.AVRational | None) -> Fraction:
    """Zero if it is not set."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction()


def frame_samples(
    frame: av.VideoFrame, layout: str, size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    # The frame's own methods keep a converter for each thread, and a forked child hangs in freeing those.
    converted = VideoReformatter().reformat(frame, *size or (frame.width, frame.height), format=layout)
    return np.asarray(converted.to_ndarray(), np.uint8)


def tone_mapped(light: NDArray[np.float64], *, knee: float, peak: float) -> NDArray[np.float64]:
    """[height, width, 3] of linear light, in which all from `knee` to `peak` is pressed in below 1."""
    frame, graph = av.VideoFrame.from_ndarray(light.astype(np.float32), format="gbrpf32le"), Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
        graph.add("tonemap", f"mobius:param={knee}:peak={peak}:desat=0"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return np.asarray(graph.vpull().to_ndarray(), np.float64)


def frame_orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    # The nearest orientation to a matrix that sends (x, y) to (ax + cy, bx + dy).
    if abs(a) + abs(d) >= abs(b) + abs(c):
        return (1 if d >= 0 else 4) if a >= 0 else (2 if d >= 0 else 3)
    return (5 if c >= 0 else 6) if b >= 0 else (8 if c >= 0 else 7)


def decode_still(blob: Blob, format_name: str, limits: MediaLimits) -> PIL.Image.Image | None:
    """The upright picture, or None unless the file is one picture with at most an alpha plane."""
    demuxer, decoders = _STILL_READERS[format_name]
    try:
        with blob.open() as file, open_container(file, demuxer, decoders, limits) as container:
            streams = container.streams.video
            if not 1 <= len(streams) <= 2:
                return None
            for stream in streams:
                if (decoder := stream.codec_context) is None or decoder.name not in decoders:
                    return None
                if not decoder.width or stream.frames > 1:
                    return None
                limits.check_pixels(decoder.width, decoder.height)
                decoder.options = decoder_options(limits)
            frames = {p.stream_index: frame for p in container.demux(streams) for frame in p.decode()}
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


def _refuse_to_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise MediaError("the file refers to another resource, which is not opened")
