"""A checkpoint whose weights are one safetensors file, or the shards that its index lists."""

from collections.abc import Mapping
from pathlib import Path

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Checkpoint, reading
from foveal.loader.safetensors.files import Safetensor, tensors_in
from foveal.loader.safetensors.quantization import joined, quantization_of
from foveal.loader.tensors import StoredTensor
from foveal.utils.notices import notice_once

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


class SafetensorsCheckpoint(Checkpoint):
    @property
    def has_weights(self) -> bool:
        return self.has(_WEIGHTS) or self.has(_WEIGHT_INDEX)

    def weight_files(self) -> list[Path]:
        """A single file wins, as in transformers: saving one over shards leaves their index behind."""
        with reading(_WEIGHT_INDEX):
            shards = sorted(set(self.json(_WEIGHT_INDEX).get("weight_map", {}).values()) - {_WEIGHTS})
            if shards and not self.has(_WEIGHTS):
                return [self.file(name) for name in shards]
            if shards and all(map(self.has, shards)):
                notice_once(f"{self.name} has both {_WEIGHTS} and shards. The shards are not read.")
        return [self.file(_WEIGHTS)]

    def tensors(self) -> Mapping[str, StoredTensor]:
        quantization = quantization_of(self.config)  # refused before any weights are fetched
        tensors: dict[str, Safetensor] = {}
        for path in self.weight_files():
            for tensor in tensors_in(path):
                if tensor.name in tensors:
                    raise CheckpointError(f"The checkpoint holds the tensor {tensor.name} twice.")
                tensors[tensor.name] = tensor
        return joined(tensors, quantization)
