"""The allow list of formats, recognised by their first bytes and never by a name or a label."""

import re
from pathlib import Path
from typing import Literal

from PIL import GifImagePlugin

from foveal.errors import MediaError
from foveal.media.blobs import FileBlob
from foveal.media.errors import blaming_input, excerpt

HEAD_BYTES = 1040  # viewers look for a PDF's first line in the first kilobyte
IMAGE_FORMATS = ("JPEG", "PNG", "WebP", "GIF", "TIFF", "BMP", "AVIF", "HEIC")
VIDEO_FORMATS = ("MP4/MOV", "MKV/WebM", "MPEG-TS", "GIF")
TRANSPORT_PACKET_BYTES = (188, 192)  # cameras put a time before each
MEDIA_FORMATS = tuple(dict.fromkeys(IMAGE_FORMATS + VIDEO_FORMATS))
# What a name suggests, for when the content cannot be read or has not been fetched.
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".avif")
MEDIA_SUFFIXES = (*_IMAGE_SUFFIXES, ".heic", ".heif", *VIDEO_SUFFIXES, ".pdf")

_PREFIXES = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG\r\n\x1a\n",),
    "GIF": (b"GIF87a", b"GIF89a"),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "MKV/WebM": (b"\x1a\x45\xdf\xa3",),
    "PDF": (b"%PDF-",),
    # The rest are recognised only so that a refusal can name them.
    "FLV": (b"FLV\x01",),
    "an HLS playlist, which only foveal watch reads": (b"#EXTM3U",),
    "Ogg": (b"OggS",),
    "JPEG XL": (b"\xff\x0a", b"\0\0\0\x0cJXL "),
    "JPEG 2000": (b"\0\0\0\x0cjP  ",),
}
_PDF_LINE = re.compile(rb"%PDF-\d\.\d *[\r\n]")  # with its end, which a string in a JSON file cannot hold
_RIFF_KINDS = {b"WEBP": "WebP", b"AVI ": "AVI", b"WAVE": "WAV"}
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_QUICKTIME_FIRST_BOXES = (b"moov", b"mdat", b"wide", b"free", b"skip")
_BMP_HEADER_SIZES = (12, 40, 52, 56, 64, 108, 124)


def format_of(head: bytes) -> str | None:
    for name, prefixes in _PREFIXES.items():
        if head.startswith(prefixes):
            return name
    if head.startswith(b"RIFF"):
        return _RIFF_KINDS.get(head[8:12])
    if head.startswith(b"BM") and int.from_bytes(head[14:18], "little") in _BMP_HEADER_SIZES:
        return "BMP"
    if head[4:8] == b"ftyp":
        box = head[: int.from_bytes(head[:4])]
        brands = {box[start : start + 4] for start in range(8, len(box), 4)}
        return "AVIF" if brands & _AVIF_BRANDS else "HEIC" if brands & _HEIC_BRANDS else "MP4/MOV"
    if head[4:8] in _QUICKTIME_FIRST_BOXES:
        return "MP4/MOV"
    if any(head[size - 188 :: size][:4] == b"GGGG" for size in TRANSPORT_PACKET_BYTES) and b"\0" in head:
        return "MPEG-TS"
    is_archive = head.startswith(b"PK\3\4") or head[257:262] == b"ustar"
    return "PDF" if _PDF_LINE.search(head) and not is_archive else None


def require_format(head: bytes, allowed: tuple[str, ...]) -> str:
    """The format's name, or a refusal that says what the data seem to be."""
    name = format_of(head)
    if name is not None and name in allowed:
        return name
    if not head:
        raise MediaError("the data are empty")
    if name == "PDF":
        raise MediaError(
            'the data are PDF; send a document in a "file" part, or "input_file" in /v1/responses'
        )
    if name is None:
        name = "HTML or XML text" if head.lstrip().startswith(b"<") else "of an unknown format"
    raise MediaError(f"the data are {name}; expected one of {', '.join(allowed)}")


def format_of_file(path: Path) -> str | None:
    with blaming_input(f"cannot read {excerpt(path)}"):
        return format_of(FileBlob(path.resolve()).read(HEAD_BYTES))


def sniff_modality(path: Path) -> Literal["image", "video"]:
    """What a local file holds. An animated GIF counts as a video."""
    with blaming_input(f"cannot read {excerpt(path)}"), FileBlob(path.resolve()).open() as file:
        name = require_format(file.read(HEAD_BYTES), MEDIA_FORMATS)
        if name == "GIF":
            file.seek(0)
            return "video" if GifImagePlugin.GifImageFile(file).is_animated else "image"
        return "image" if name in IMAGE_FORMATS else "video"
