"""The matrices of bitsandbytes. They carry their own settings, so its `quantization_config` is not needed."""

import json
import math
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json, reading
from foveal.loader.safetensors.encodings import Encoding
from foveal.loader.safetensors.files import Safetensor
from foveal.loader.safetensors.matrices import QuantizedMatrix
from foveal.loader.tensors import OpenFiles, StoredTensor

_STATE = ".quant_state.bitsandbytes__"
_LARGEST_BYTE = 127


class _FourBits(NamedTuple):
    """Each code picks one of 16 values, which the largest magnitude of its block scales."""

    codes: Safetensor
    state: Json
    tables: Mapping[str, Safetensor]
    form: None = None
    reason_to_widen: str = "NF4 and FP4 weights of bitsandbytes"

    @property
    def name(self) -> str:
        return self.codes.name

    @property
    def shape(self) -> list[int]:
        return list(self.state["shape"])

    def read(self, files: OpenFiles) -> Tensor:
        tables, state = {role: each.read(files) for role, each in self.tables.items()}, self.state
        scales, pairs = tables["absmax"], self.codes.read(files).flatten().view(torch.uint8)
        if "nested_absmax" in tables:  # the scales are quantised in the same way
            scales = tables["nested_quant_map"][scales.int()]
            scales = (
                _scaled(scales, tables["nested_absmax"], state["nested_blocksize"]) + state["nested_offset"]
            )
        values = tables["quant_map"][torch.stack([pairs >> 4, pairs & 15], 1).flatten().int()]
        return _scaled(values[: math.prod(self.shape)], scales, state["blocksize"]).view(self.shape)


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    return values.float().mul_(scales.repeat_interleave(block)[: len(values)])


def joined(sources: Mapping[str, Safetensor]) -> dict[str, StoredTensor]:
    """With the tensors of each quantised module as one, under the name of its `weight`."""
    left, matrices = dict(sources), dict[str, StoredTensor]()
    with closing(OpenFiles()) as files:
        for name in [name for name in sources if _STATE in name or name.endswith(".SCB")]:
            with reading(f"The quantised layer with the tensor {name}"):
                if _STATE in name:
                    weight, state = name.partition(_STATE)[0], left.pop(name).integers(files)
                    matrices[weight] = _four_bits(weight, json.loads(bytes(state)), left)
                else:
                    module = name.removesuffix("SCB")
                    matrices[f"{module}weight"] = _eight_bits(module, left, files)
    return {**left, **matrices}


def _four_bits(weight: str, state: Json, left: dict[str, Safetensor]) -> _FourBits:
    count = math.prod(state["shape"])
    lengths = {"quant_map": 16, "absmax": -(-count // state["blocksize"])}
    if "nested_blocksize" in state:
        lengths |= {
            "nested_quant_map": 256,
            "nested_absmax": -(-lengths["absmax"] // state["nested_blocksize"]),
        }
    codes, tables = left.pop(weight), {role: left.pop(f"{weight}.{role}") for role in lengths}
    if codes.size != -(-count // 2) or any(list(tables[role].shape) != [lengths[role]] for role in lengths):
        raise CheckpointError(f"The tensors of {weight} do not have the sizes that its quant_state implies.")
    return _FourBits(codes, state, tables)


def _eight_bits(module: str, left: dict[str, Safetensor], files: OpenFiles) -> QuantizedMatrix:
    codes, scales, order = (left.pop(module + end, None) for end in ("weight", "SCB", "weight_format"))
    is_by_rows = not order or not order.read(files).any()
    if not (codes and scales and is_by_rows and codes.dtype == "I8" and scales.shape == codes.shape[:1]):
        raise CheckpointError(f"The tensor {module}weight is not stored as rows of bytes with a scale each.")
    outputs, inputs = codes.shape
    encoding = Encoding("int8", 8, (outputs, inputs), (1, inputs), unit=1 / _LARGEST_BYTE)
    return QuantizedMatrix(encoding, {"codes": codes, "scales": scales})
