"""Tells files apart without reading terabytes at each start. The stored state depends on every detail."""

import hashlib
import os
from pathlib import Path

from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.gguf.files import GgufFiles

_BLOCK = 4096
MANY_BLOCKS = 4096  # all of a file of up to 16 MiB
_MODEL_SUFFIXES = (".json", ".jinja", ".safetensors")


def stamp_of(file: Path | int) -> str | None:
    """Changes when a file is written, and often when it is only copied. None if it cannot be found."""
    try:
        status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


def file_fingerprint(path: Path, blocks: int) -> bytes:
    """Covers the size, and evenly spaced blocks from the first byte to the last."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        sha = hashlib.sha256(b"%d " % size)
        if size <= blocks * _BLOCK:
            sha.update(file.readall())
        else:
            for index in range(blocks):
                sha.update(os.pread(file.fileno(), _BLOCK, index * (size - _BLOCK) // (blocks - 1)))
    return sha.digest()


def close_fingerprint(path: Path) -> str | None:
    """For a file that a row reads in any case. It notices a small edit. None if it cannot be read."""
    try:
        return file_fingerprint(path, MANY_BLOCKS)[:16].hex()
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
