"""Tells a JPEG that ends early. libjpeg silently makes up the rest, as grey or as a coarser picture."""

import io
import re
from collections.abc import Iterator

import PIL.Image
from PIL import JpegImagePlugin

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # but for those that may stand within a scan
_END, _SCAN = 0xD9, 0xDA
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_COEFFICIENTS = range(64)
_FILLER = bytes(range(255)) * 16  # which has no marker
_UNWRITTEN = bytes(256)  # as in a download whose space was reserved


def ends_early(data: bytes, picture: PIL.Image.Image) -> bool:
    """`picture` is what Pillow has made of `data`."""
    lacking: set[tuple[int, int]] = set()  # coefficients of components, whose last bit has not come
    is_progressive, scans = False, 0
    for marker, start, body in _segments(data):
        if marker in (*_SEQUENTIAL, _PROGRESSIVE):
            is_progressive = marker == _PROGRESSIVE
            lacking = {(component, each) for component in body[6::3] for each in _COEFFICIENTS}
        elif marker == _SCAN and len(body) > 3:
            first, last, bits = body[-3:] if is_progressive else (0, 63, 0)
            sent = () if bits & 0xF else range(first, last + 1)
            lacking -= {(component, each) for component in body[1:-3:2] for each in sent}
            scans += 1
        elif marker == _END:
            # What is missing of a picture in one scan is grey, which saves most from a second decoding.
            corner = picture.crop((picture.width - 1, picture.height - 1, *picture.size))
            may_be_cut = scans > 1 or set(corner.tobytes()) <= {127, 128}
            return bool(lacking) or (may_be_cut and _reads_on(data[:start], picture))
    return data.endswith(_UNWRITTEN)


def _segments(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each one's marker, place and content."""
    position = 2
    while found := _MARKER.search(data, position):
        position = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        yield found[0][1], found.start(), data[found.end() + 2 : position]


def _reads_on(before_end: bytes, picture: PIL.Image.Image) -> bool:
    """Whether bytes put before the end marker change the picture. A whole one ignores them."""
    padded = JpegImagePlugin.JpegImageFile(io.BytesIO(before_end + _FILLER + bytes([0xFF, _END])))
    return padded.tobytes() != picture.tobytes()
