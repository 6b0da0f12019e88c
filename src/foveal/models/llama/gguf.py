"""Llama in GGUF files."""

import re
from dataclasses import replace

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.decoder import GgufDecoder
from foveal.loader.gguf.parts import Part, transposed_order


class LlamaDecoder(GgufDecoder):
    def restored(self, name: str, part: Part, text: Json) -> Part:
        """The file has each head's rows in the pairs that turn together, and the original in two halves."""
        if not re.search(r"\.[qk]_proj\.", name):
            return part
        dim = text["head_dim"]
        return replace(part, row_order=transposed_order(part.shape[0] // dim, dim // 2, 2))
