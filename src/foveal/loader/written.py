"""Finds the zeros that a download leaves in a file which was given its full size at the start.

No format has a checksum, and sound files have zeros too: rows that pad a matrix, a projection that a merge
turned off, or a bias. So only runs that none of those can make count. They take a few reads to find.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from foveal.errors import CheckpointError

_PROBE = 128  # bytes
_SAMPLES = 256  # matrices
_MOST_PADDING = 32  # as the inverse of its share of a matrix
_MAY_BE_ZERO = re.compile(r"(?:qzeros|zero_point|g_idx|shape|bias|lora_B\.weight)$|pos(?:ition)?_emb")


class Extent(NamedTuple):
    """Of a tensor."""

    start: int
    size: int
    name: str
    shape: Sequence[int]


def check_written(path: Path, file: BinaryIO, extents: Iterable[Extent]) -> None:
    def is_blank(matrix: Extent, place: int) -> bool:
        size = min(_PROBE, matrix.size)
        return not any(os.pread(file.fileno(), size, matrix.start + min(place, matrix.size - size)))

    def ends_blank(matrix: Extent, beyond_padding: bool = False) -> bool:
        return is_blank(matrix, matrix.size - beyond_padding * (matrix.size // _MOST_PADDING))

    def spans(first: Extent, second: Extent) -> bool:
        """Whether zeros run from one matrix into the next, and start or end well within one of them."""
        if not ends_blank(first) or not is_blank(second, 0):
            return False
        starts_within = ends_blank(first, beyond_padding=True) and not is_blank(first, 0)
        return starts_within or (is_blank(second, second.size // _MOST_PADDING) and not ends_blank(second))

    tensors = sorted(each for each in extents if each.size >= _PROBE and not _MAY_BE_ZERO.search(each.name))
    matrices = [each for each in tensors if each.shape[1:]]
    if not any(map(ends_blank, matrices[:: -(1 + len(matrices) // _SAMPLES)])):
        return
    whole, last = Extent(0, os.fstat(file.fileno()).st_size, "", ()), matrices[-1]
    gaps = [first for first, second in pairwise(matrices) if spans(first, second)]
    if ends_blank(whole) and ends_blank(last):
        gaps += [last] * (last is not tensors[-1] or ends_blank(last, beyond_padding=True))
    if gaps:
        raise CheckpointError(
            f"{path} has only zeros where the rest of {gaps[0].name} should be, as after a download that did "
            "not finish. Download it again."
        )
