"""The model as an adapter sees it, where PEFT's `modules_to_save` gave that whole tensors of its own."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeAlias

from torch import Tensor

from foveal.core.lora import Adapter
from foveal.core.step import Chunk
from foveal.layers.decoder import Decoder
from foveal.models.family import Model

Rebuild: TypeAlias = Callable[[Mapping[str, Tensor]], Model]
"""Makes the model again with these tensors in place of the checkpoint's. It shares the other matrices."""


class AdaptedModels:
    """Each is made when it is first used, and goes with its adapter. All share the decoder's layers."""

    def __init__(self, base: Model, rebuild: Rebuild) -> None:
        self._base, self._rebuild = base, rebuild
        self._models: weakref.WeakKeyDictionary[Adapter, Model] = weakref.WeakKeyDictionary()

    def of(self, adapter: Adapter | None) -> Model:
        model = self._base
        if adapter is None:
            return model
        if adapter not in self._models:
            if adapter.tower_tensors:
                model = replace(model, encode=self._rebuild(adapter.tower_tensors).encode)
            if adapter.embeddings:
                model = replace(model, decoder=model.decoder.with_embeddings(**adapter.embeddings))
            self._models[adapter] = model
        return self._models[adapter]

    def by_decoder(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Decoder, list[Chunk]]]:
        """The runs of chunks that have the same embeddings and head."""
        return (
            (key, list(run)) for key, run in groupby(chunks, lambda chunk: self.of(chunk.adapter).decoder)
        )
