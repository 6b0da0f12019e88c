"""SHA-256 over several values, such that no two lists of values give the same input."""

import hashlib


def digest_of(*parts: object) -> bytes:
    """Bytes and memory views count as they are; strings, numbers and tuples of them by their repr."""
    sha = hashlib.sha256()
    for part in parts:
        is_buffer = isinstance(part, bytes | memoryview)
        data = memoryview(part if isinstance(part, bytes | memoryview) else repr(part).encode())
        sha.update(bytes([is_buffer]) + data.nbytes.to_bytes(8, "little"))
        sha.update(data)
    return sha.digest()
