"""Peak memory of taking 16 frames from a clip, and from one ten times as long. Linux only.

python benchmarks/video_memory.py [--frames 1800]
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from foveal.media.sources import MediaAccess
from foveal.media.video import open_video
from tests.support.media_fixtures import repeated_clip

WIDTH, HEIGHT, FPS = 1280, 720, 30
SCENE_FRAMES = 60
FRAMES_TAKEN = 16


def encode_scene() -> bytes:
    """Two seconds of a sliding texture."""
    texture = np.random.default_rng(0).integers(0, 256, (HEIGHT // 16, WIDTH // 16, 3), np.uint8)
    texture = texture.repeat(16, 0).repeat(16, 1)
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        for index in range(SCENE_FRAMES):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, 3 * index, 1), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def peak_mib() -> float:
    """Of this process and of its decoder's, added up."""
    # Unlike `ru_maxrss`, this figure does not inherit the parent's peak.
    statuses = (Path(f"/proc/{each.pid}/status") for each in [psutil.Process(), *psutil.Process().children()])
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", path.read_text())[0]) for path in statuses) / 1024


def measure(path: Path) -> None:
    before, start = peak_mib(), time.perf_counter()
    video = open_video(path, MediaAccess(any_local_file=True))
    video.digest()
    indices = np.linspace(0, video.frame_count - 1, FRAMES_TAKEN).astype(int).tolist()
    taken = sum(1 for _ in video.decode(indices))
    seconds = time.perf_counter() - start
    print(
        f"{taken} of {video.frame_count:,} frames, {path.stat().st_size / 2**20:.0f} MiB file: "
        f"peak {peak_mib():.1f} MiB, {peak_mib() - before:.1f} over imports, {seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1800, help="length of the shorter clip")
    parser.add_argument("--measure", type=Path, help="measure this file, in this process")
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return
    scene, repeats = encode_scene(), max(1, arguments.frames // SCENE_FRAMES)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        for factor in (1, 10):
            path.write_bytes(repeated_clip(scene, repeats * factor))
            subprocess.run([sys.executable, __file__, "--measure", path], check=True)


if __name__ == "__main__":
    main()
