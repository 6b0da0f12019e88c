"""The one gate between what a request names and the bytes behind it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard
from urllib.parse import unquote

from foveal.core.units import Modality
from foveal.errors import MediaError
from foveal.media.blobs import Blob, FileBlob, GrowingFileBlob, MemoryBlob
from foveal.media.cancellation import check_cancelled
from foveal.media.errors import excerpt
from foveal.media.inline import decode_base64, decode_data_url, is_base64_media
from foveal.media.limits import ByteLimit, MediaLimits

_SCHEME = re.compile(r"(data|file):|([a-z][a-z0-9+.-]{0,31})://", re.IGNORECASE)
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class MediaAccess:
    """What a request may reach. By default: no local file, and public addresses only."""

    local_root: Path | None = None
    """Local files must lie under this folder, once links are resolved. It overrides `any_local_file`."""
    any_local_file: bool = False
    allowed_domains: tuple[str, ...] = ()
    """If any are named, only these hosts are fetched from, and they may be private."""
    limits: MediaLimits = field(default_factory=MediaLimits)


@dataclass(eq=False)
class Download:
    """Stands for a URL in a prompt. It has its data by the time that the prompt is planned."""

    data: bytes = field(default=b"", repr=False)


EncodedSource = bytes | bytearray | memoryview | str | os.PathLike[str] | Download


def is_encoded_source(source: object) -> TypeGuard[EncodedSource]:
    return isinstance(source, bytes | bytearray | memoryview | str | os.PathLike | Download)


def limit_in_memory(limits: MediaLimits, modality: Modality) -> ByteLimit:
    if modality == "video":
        return limits.byte_limit("max_video_bytes", "max_video_bytes_in_memory")
    return limits.byte_limit("max_image_bytes")


def open_blob(source: EncodedSource, access: MediaAccess, modality: Modality) -> Blob:
    check_cancelled()
    in_memory = limit_in_memory(access.limits, modality)
    if isinstance(source, Download):
        return MemoryBlob(source.data)
    if isinstance(source, bytes | bytearray | memoryview):
        in_memory.check(memoryview(source).nbytes)
        return MemoryBlob(bytes(source))
    if not isinstance(source, str):
        return _local_file(os.fsdecode(source), access, modality)

    text = source.lstrip()
    match = _SCHEME.match(text)
    scheme = (match[1] or match[2]).lower() if match else None
    if scheme == "data":
        return MemoryBlob(decode_data_url(text, in_memory))
    if scheme in ("http", "https"):
        raise MediaError("frames that are URLs must come in a list")  # any other URL has been fetched
    if scheme == "file":
        return _local_file(_path_of_file_url(text), access, modality)
    if scheme is not None:
        streams = ", or foveal watch for a stream" if scheme.startswith("rtsp") else ""
        raise MediaError(f"{scheme}: URLs are not read; use http, https, data or file{streams}")
    if is_base64_media(text):
        return MemoryBlob(decode_base64(text, in_memory))
    if not text:
        raise MediaError("the source is an empty string")
    if len(source) > _LONGEST_PATH:
        raise MediaError("the text is not a URL, a path, or the base64 of a known format")
    return _local_file(source, access, modality)


def path_within(source: str, root: Path) -> Path | None:
    """The regular file under `root` that a path or a file: URL names, if it names one."""
    text = source.lstrip()
    try:
        name = _path_of_file_url(text) if text[:5].lower() == "file:" else source
        path = Path(name).resolve(strict=True) if len(name) <= _LONGEST_PATH else root
        return path if path.is_relative_to(root.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def _path_of_file_url(url: str) -> str:
    path = url[len("file:") :]
    if path.startswith("//"):
        host, slash, rest = path[2:].partition("/")
        if host.lower() not in ("", "localhost"):
            raise MediaError("a file: URL takes an absolute path and no host, as in file:///photos/cat.jpg")
        path = slash + rest
    return unquote(path)


def _local_file(name: str, access: MediaAccess, modality: Modality) -> Blob:
    root = access.local_root
    if root is None and not access.any_local_file:
        raise MediaError("local files are not read unless a media folder is allowed; send a URL or base64")
    try:
        path = Path(name).resolve(strict=True)
        if root is not None and not path.is_relative_to(root.resolve()):
            raise PermissionError
        blob = (GrowingFileBlob if modality == "video" else FileBlob)(path)
    except (OSError, ValueError, RuntimeError):
        # One answer for missing and forbidden, or requests could map the disk.
        where = "" if root is None else " in the allowed media folder"
        raise MediaError(f"{excerpt(name, 200)} is not a readable file{where}") from None
    access.limits.byte_limit(f"max_{modality}_bytes").check(blob.size)
    return blob
