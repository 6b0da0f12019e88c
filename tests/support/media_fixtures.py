"""Pictures and clips whose pixels say which way up they are, and which frame."""

import io
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps
from typing import Any

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

CARD_COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}
UPRIGHT_CORNERS = ("red", "green", "blue", "yellow")
"""Top left, top right, bottom left, bottom right."""

_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0:bframes=2"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:scenecut=0"},
    "libvpx": {"deadline": "realtime"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libsvtav1": {"preset": "12"},
}


def card(width: int = 96, height: int = 64) -> PIL.Image.Image:
    """Four quarters in the colours of `UPRIGHT_CORNERS`."""
    quarters = np.array(list(CARD_COLOURS.values()), np.uint8).reshape(2, 2, 3)
    return PIL.Image.fromarray(quarters).resize((width, height), PIL.Image.Resampling.NEAREST)


def corners(pixels: Pixels) -> tuple[str, ...]:
    """The card colour near each corner of [height, width, 3], or "other"."""
    height, width = pixels.shape[:2]
    samples = [pixels[height * y // 8, width * x // 8].astype(int) for y in (1, 7) for x in (1, 7)]
    return tuple(
        next((name for name, colour in CARD_COLOURS.items() if abs(sample - colour).max() < 40), "other")
        for sample in samples
    )


def noise(width: int, height: int, seed: int = 0, channels: int = 3) -> Pixels:
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def image_bytes(picture: PIL.Image.Image | NDArray[Any], format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image = PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file, format, **options)
    return file.getvalue()


def counter_frame(number: int, width: int = 64, height: int = 48) -> Pixels:
    """A 4x4 grid of black and white blocks that spell `number` in binary."""
    bits = ((number >> np.arange(16)) & 1).astype(np.uint8).reshape(4, 4) * 255
    return np.repeat(bits.repeat(height // 4, 0).repeat(width // 4, 1)[..., None], 3, 2)


def read_counter(frame: Pixels) -> int:
    """The number on a counter frame of [height, width, 3], at any scale."""
    rows, columns = (np.arange(1, 8, 2) * size // 8 for size in frame.shape[:2])
    bits = frame[np.ix_(rows, columns)].mean(-1).ravel() > 127
    return int(bits @ (1 << np.arange(16)))


def counter_clip(count: int, *, width: int = 64, height: int = 48, **options: Any) -> bytes:
    """Frames numbered from 0. `options` are those of `clip_bytes`."""
    return clip_bytes((counter_frame(number, width, height) for number in range(count)), **options)


def card_clip(count: int = 3, **options: Any) -> bytes:
    return clip_bytes([np.asarray(card())] * count, **options)


class _Pipe:
    """A sink that cannot seek, as a live recorder has."""

    def __init__(self, file: io.BytesIO) -> None:
        self.write = file.write


def _on_its_own_thread(function):
    """As root, the AV1 encoder gives its caller's thread real-time priority, and never takes it back."""

    @wraps(function)
    def call(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    return call


@_on_its_own_thread
def _in_bt2020(pixels: np.ndarray) -> av.VideoFrame:
    """By the standard's own formula, so that no error of swscale's hides another."""
    signal = pixels / 255
    luma = signal @ [0.2627, 0.678, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = np.dstack([16 + 219 * luma, 128 + 224 * blue, 128 + 224 * red]) * 256
    return av.VideoFrame.from_ndarray(planes.round().astype(np.uint16), format="yuv444p16le")


def clip_bytes(
    frames: Iterable[Pixels],
    *,
    fps: int | Fraction = 10,
    times: Sequence[float] | None = None,
    container: str = "mp4",
    codec: str = "libx264",
    pixel_format: str = "yuv420p",
    keyframe_interval: int = 30,
    rotation: int = 0,
    mirrored: bool = False,
    pixel_aspect: Fraction | None = None,
    muxer_options: dict[str, str] | None = None,
    seekable: bool = True,
    colours: tuple[int, int] | None = None,
) -> bytes:
    """`times` (seconds) replace the constant rate. A viewer turns it `rotation` degrees anticlockwise.

    `colours` are the primaries and the transfer of H.273, for a clip of the best quality in BT.2020's YUV.
    """
    os.environ.setdefault("SVT_LOG", "1")  # The AV1 encoder otherwise prints its settings.
    file = io.BytesIO()
    with av.open(
        file if seekable else _Pipe(file), "w", container, container_options=muxer_options
    ) as output:
        stream = output.add_stream(codec, rate=fps, options=dict(_ENCODER_OPTIONS.get(codec, {})))
        tick = 1 / Fraction(fps) if times is None else Fraction(1, 3000)
        stream.codec_context.pix_fmt, stream.codec_context.gop_size = pixel_format, keyframe_interval
        stream.codec_context.time_base, stream.codec_context.thread_count = tick, 1
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if colours:
            stream.codec_context.color_primaries, stream.codec_context.color_trc = colours
            stream.codec_context.colorspace = 9
            stream.codec_context.options |= {"qp": "0"}
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgba" if pixels.shape[2] == 4 else "rgb24")
            if colours:
                frame = _in_bt2020(pixels)
            frame.pts, frame.time_base = index if times is None else round(times[index] / tick), tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def repeated_clip(scene: bytes, times: int) -> bytes:
    """Copies packets, which is far quicker than encoding."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        for repeat in range(times):
            with av.open(io.BytesIO(scene)) as source:
                if repeat == 0:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        shift = repeat * source.streams.video[0].duration
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return file.getvalue()


def with_frames_overwritten(data: bytes, frames: Iterable[int]) -> bytes:
    """The clip with these frames' packets made undecodable."""
    damaged = bytearray(data)
    with av.open(io.BytesIO(data)) as container:
        packets = sorted((p.pts, p.pos, p.size) for p in container.demux() if p.size)
    for _, start, size in (packets[frame] for frame in frames):
        damaged[start : start + size] = b"\xff" * size
    return bytes(damaged)


def pdf_bytes(pictures: list[PIL.Image.Image], dpi: float = 200) -> bytes:
    """A page for each picture."""
    return image_bytes(pictures[0], "PDF", save_all=True, append_images=pictures[1:], resolution=dpi)
