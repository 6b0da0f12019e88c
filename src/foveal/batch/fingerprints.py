"""Tells files apart without reading terabytes at each start. The stored state depends on every detail."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.files import GgufFiles
from foveal.media.formats import sniff_modality

_BLOCK = 4096
MANY_BLOCKS = 4096  # all of a file of up to 16 MiB
_MODEL_SUFFIXES = (".json", ".jinja", ".safetensors")


def stamp_of(file: Path | int) -> str | None:
    """The size, the time of writing, and the time of any change, which no program can set back.

    A copy has another stamp. None if the file cannot be found.
    """
    try:
        status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def was_written(before: str | None, after: str | None) -> bool:
    """By two stamps. A file that was only renamed, or given other permissions, was not."""
    return (before or "").split()[:2] != (after or "").split()[:2]


def file_fingerprint(path: Path, blocks: int | None = None) -> bytes:
    """Covers the size and all the bytes, or so many `blocks`, evenly spaced from the first to the last."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        sha = hashlib.sha256(b"%d " % size)
        if blocks is None or size <= blocks * _BLOCK:
            return hashlib.file_digest(file, lambda: sha).digest()
        for index in range(blocks):
            sha.update(os.pread(file.fileno(), _BLOCK, index * (size - _BLOCK) // (blocks - 1)))
    return sha.digest()


def row_fingerprint(path: Path) -> str | None:
    """Of all of a document or a picture, and of samples of a video. None if it cannot be read."""
    return _row_fingerprint(path, stamp_of(path))


@lru_cache(64)
def _row_fingerprint(path: Path, _stamp: str | None) -> str | None:
    """Once for all the rows that read a file."""
    try:
        is_video = sniff_modality(path) == "video"
    except Exception:  # It is a PDF, or its row will say what is wrong with it.
        is_video = False
    return _short_fingerprint(path, MANY_BLOCKS if is_video else None)


def differs_from(recorded: str | None, path: Path, *, is_written_since: bool) -> bool:
    """Whether a file may be another than a row read. One that is gone is still that which it last was."""
    if row_fingerprint(path) in (recorded, None):
        return False
    # Earlier releases recorded nothing, or samples of any large file. An edit may lie between those.
    return is_written_since or recorded not in (None, _short_fingerprint(path, MANY_BLOCKS))


def _short_fingerprint(path: Path, blocks: int | None) -> str | None:
    try:
        return file_fingerprint(path, blocks)[:16].hex()
    except OSError:
        return None


def model_fingerprint(found: Checkpoint | GgufFiles) -> str:
    """A hub model is known by its commit, and a folder or a GGUF model by its files, so that it may move."""
    if isinstance(found, GgufFiles):
        parts = (file_fingerprint(path, MANY_BLOCKS) for path in (*found.decoder, *found.tower))
        return f"files {hashlib.sha256(b''.join(parts)).hexdigest()}"
    if found.commit:
        return f"revision {found.commit}"
    sha = hashlib.sha256()
    for path in sorted(found.folder.iterdir()):
        if path.suffix in _MODEL_SUFFIXES and path.is_file():
            sha.update(os.fsencode(path.name) + b"\0" + file_fingerprint(path, MANY_BLOCKS))
    return f"files {sha.hexdigest()}"


def adapter_fingerprint(path: str) -> str:
    """By all of its contents, which are small, wherever they are."""
    source, sha = Checkpoint(path), hashlib.sha256()
    for name in (ADAPTER_SETTINGS, ADAPTER_TENSORS):
        with source.file(name).open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return sha.hexdigest()
