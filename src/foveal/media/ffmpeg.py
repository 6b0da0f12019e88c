"""The one place where FFmpeg is given input. Import it only when needed: it loads PyAV."""

import struct
from typing import BinaryIO, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from foveal.errors import MediaError
from foveal.media.limits import MediaLimits
from foveal.media.orientation import UPRIGHT, matrix_orientation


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
        container_options={"protocol_whitelist": "none", "codec_whitelist": ",".join(decoders)},
        metadata_errors="replace",
        io_open=_refuse_to_open,
    )


def decoder_options(limits: MediaLimits) -> dict[str, str]:
    """A backstop against headers that understate the size. It is loose, since FFmpeg counts padding."""
    return {"max_pixels": str(min(2 * limits.max_pixels + 2**20, 2**31 - 1))}


def frame_samples(
    frame: av.VideoFrame, layout: str, size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    # The frame's own methods keep a converter for each thread, and a forked child hangs in freeing those.
    converted = VideoReformatter().reformat(frame, *size or (frame.width, frame.height), format=layout)
    return np.asarray(converted.to_ndarray(), np.uint8)


def frame_orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return matrix_orientation(a, b, c, d)


def _refuse_to_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise MediaError("the file refers to another resource, which is not opened")
