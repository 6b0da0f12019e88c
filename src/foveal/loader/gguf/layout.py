"""How a family lies in GGUF's files."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.tower import GgufTower


class GgufLayout(NamedTuple):
    architectures: Sequence[str]  # the values of `general.architecture` that it reads
    decoder: GgufDecoder
    tower: GgufTower | None = None
    prefix: str = "model."  # of the decoder's tensors in the original
