"""The one place where libheif is given input, in a child process.

pillow-heif is not registered with Pillow, which would change `Image.open` for the host program.
"""

from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import pillow_heif
from numpy.typing import NDArray

from foveal.media.blobs import Blob


class Header(NamedTuple):
    size: tuple[int, int]  # with the container's turns, and not EXIF's
    pictures: int
    colours: dict[Any, Any]  # for a PIL image's `info`


class Samples(NamedTuple):
    """Not a PIL image, which would double the child's memory and be copied again to be sent."""

    mode: str
    size: tuple[int, int]
    stride: int
    data: NDArray[np.uint8]

    def picture(self) -> PIL.Image.Image:
        return PIL.Image.frombytes(self.mode, self.size, self.data.data, "raw", self.mode, self.stride)


def header(blob: Blob) -> Header:
    heif = pillow_heif.open_heif(blob.read())
    return Header(
        heif.size, len(heif), {name: heif.info.get(name) for name in ("icc_profile", "nclx_profile")}
    )


def samples(blob: Blob) -> Samples:
    heif = pillow_heif.open_heif(blob.read(), remove_stride=False)
    data = np.frombuffer(heif.data, np.uint8)  # This decodes, which settles the size and the stride.
    return Samples(heif.mode, heif.size, heif.stride, data)
