"""A checkpoint whose weights are one safetensors file, or the shards that its index lists."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from foveal.core.lora import ADAPTER_SETTINGS, ADAPTER_TENSORS
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, reading
from foveal.loader.safetensors import bitsandbytes
from foveal.loader.safetensors.files import Safetensor, tensors_in
from foveal.loader.safetensors.matrices import joined
from foveal.loader.safetensors.quantization import Quantization, quantization_of
from foveal.loader.tensors import StoredTensor
from foveal.utils.notices import notice_once

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
# transformers up to 5.5 repeats the decoder's prefix as it saves Qwen3.5, and puts it before the tower's too.
_DECODER_PREFIXES = re.compile(r"model\.(?:(?:model\.)?language_model\.)+")


class SafetensorsCheckpoint(Checkpoint):
    @property
    def has_weights(self) -> bool:
        return self.has(_WEIGHTS) or self.has(_WEIGHT_INDEX)

    @property
    def holds_adapter(self) -> bool:
        return self.has(ADAPTER_SETTINGS)

    @cached_property
    def _quantization(self) -> Quantization | None:
        return quantization_of(settings) if (settings := self.quantization_config) else None

    def weight_files(self) -> list[Path]:
        """A single file wins, as in transformers: saving one over shards leaves their index behind."""
        _ = self._quantization  # refuses an unknown one before any weights are fetched
        if self.holds_adapter and self.has(ADAPTER_TENSORS):
            self.file(ADAPTER_TENSORS)
        with reading(_WEIGHT_INDEX):
            shards = sorted(set(self.json(_WEIGHT_INDEX).get("weight_map", {}).values()) - {_WEIGHTS})
            if shards and not self.has(_WEIGHTS):
                return [self.file(name) for name in shards]
            if shards and all(map(self.has, shards)):
                notice_once(f"{self.name} has both {_WEIGHTS} and shards. The shards are not read.")
        return [self.file(_WEIGHTS)]

    def tensors(self) -> Mapping[str, StoredTensor]:
        tensors: dict[str, Safetensor] = {}
        for path in self.weight_files():
            for tensor in tensors_in(path):
                if tensors.setdefault(name := _meant(tensor.name), tensor) is not tensor:
                    raise CheckpointError(f"The checkpoint holds the tensor {name} twice.")
        result = joined(tensors, self._quantization) if self._quantization else bitsandbytes.joined(tensors)
        for name, each in result.items():
            if isinstance(each, Safetensor) and each.dtype.startswith("F8"):
                raise CheckpointError(f"The tensor {name} is FP8, but has no scale in a form that is read.")
        return result


def _meant(saved: str) -> str:
    if not (prefixes := _DECODER_PREFIXES.match(saved)):
        return saved
    rest = saved[prefixes.end() :]
    return f"model.{rest}" if rest.startswith("visual.") else f"model.language_model.{rest}"
