"""Sample files that live beside the repository rather than in it."""

from pathlib import Path

import pytest

_SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_file(relative: str) -> Path:
    path = _SHARED / relative
    if not path.exists():
        pytest.skip(f"the sample {relative} is absent from the folder ../shared")
    return path
