"""Finds the tensors of each quantised matrix, and its encoding, without reading its weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache
from typing import NamedTuple, TypeAlias

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import reading
from foveal.loader.safetensors.encodings import Encoding, Layout
from foveal.loader.safetensors.files import Safetensor
from foveal.loader.safetensors.quantization import Quantization
from foveal.loader.tensors import OpenFiles, StoredTensor
from foveal.ops.coded import Form, Matrix

_Parts: TypeAlias = dict[str, Safetensor]  # by their role in the encoding
_Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # the same

# Activations and the KV cache keep 16 bits, and so need none of these.
_UNUSED = re.compile(r"(?:input|output|activation|[qkv])_(?:global_)?(?:scale|zero_point)|input_scale_ub")
# Stacked experts are a parameter and no module, so its name stands where a module has "weight".
_STACK = re.compile(r"(.+\.experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_LAYOUTS: Mapping[str, Layout] = {"I32": "packed", "I8": "int8", "U8": "fp4", "F8_E4M3": "fp8"}


class QuantizedMatrix(NamedTuple):
    encoding: Encoding
    parts: _Parts

    @property
    def name(self) -> str:
        return self.parts["codes"].name

    @property
    def shape(self) -> tuple[int, int]:
        return self.encoding.shape

    @property
    def form(self) -> Form | None:
        return None if self.reason_to_widen else self.encoding.form

    @property
    def reason_to_widen(self) -> str | None:
        return self.encoding.reason_to_widen

    def read(self, files: OpenFiles) -> Matrix:
        return self.encoding.unpack({role: part.read(files) for role, part in self.parts.items()})


def joined(sources: Mapping[str, Safetensor], quantization: Quantization) -> dict[str, StoredTensor]:
    """With the tensors of each quantised module as one, under the name of its `weight`."""
    roles, result = quantization.roles, dict[str, StoredTensor]()
    modules: dict[str, dict[str, str]] = defaultdict(dict)  # from each role to its tensor's name
    for name, source in sources.items():
        module, _, end = name.rpartition(".")
        if module.endswith(".experts") and (stack := _STACK.fullmatch(name)):
            module, end = stack[1], stack[2] or "weight"
            end = f"weight_{end}" if f"weight_{end}" in roles else end
        if end in roles:
            modules[module][roles[end]] = name
        elif not _UNUSED.fullmatch(end):
            result[name] = source
    encodings = _Encodings(quantization)
    with closing(encodings.files):
        for module, names in modules.items():
            if names.keys() == {"codes"} and sources[names["codes"]].dtype != "I32":  # it was left out
                result[names["codes"]] = sources[names["codes"]]
            else:
                result.update(encodings.matrices(module, {role: sources[names[role]] for role in names}))
    return result


class _Encodings:
    def __init__(self, quantization: Quantization) -> None:
        self.files, self._quantization = OpenFiles(), quantization
        self._fitting = cache(self._first_fitting)  # a large model has a few shapes, many times each

    def matrices(self, module: str, parts: _Parts) -> Iterator[tuple[str, QuantizedMatrix]]:
        """A stack of experts gives one for each, under the names that they have when they are saved apart."""
        if missing := {"codes", "scales", *["zeros"] * bool(self._quantization.layout)} - parts.keys():
            raise CheckpointError(f"The quantised layer {module} lacks its {' and '.join(sorted(missing))}.")
        with reading(f"The quantised layer {module}, or quantization_config,"):
            inputs = parts.pop("shape").integers(self.files)[-1] if "shape" in parts else None
            if len(parts["codes"].shape) == 2:
                yield f"{module}.weight", QuantizedMatrix(self._encoding(parts, inputs), parts)
                return
            count, (experts, _, projection) = parts["codes"].shape[0], module.rpartition(".")
            for index in range(count):
                own = {role: _entry(part, index, count) for role, part in parts.items()}
                yield (
                    f"{experts}.{index}.{projection}.weight",
                    QuantizedMatrix(self._encoding(own, inputs), own),
                )

    def _encoding(self, parts: _Parts, inputs: int | None) -> Encoding:
        codes, stated = parts["codes"], self._quantization.layout
        if codes.dtype not in (types := ["I32"] if stated else _LAYOUTS):
            raise CheckpointError(
                f"The tensor {codes.name} is {codes.dtype}, but its format has {' or '.join(types)}."
            )
        shapes = tuple((role, tuple(part.shape)) for role, part in parts.items())
        encoding, misfit = self._fitting(stated or _LAYOUTS[codes.dtype], shapes, inputs)
        if misfit:
            raise CheckpointError(
                f"The tensor {parts[misfit].name} is {list(parts[misfit].shape)}, "
                f"but quantization_config implies {list(encoding.shapes()[misfit])}."
            )
        return encoding

    def _first_fitting(
        self, layout: Layout, shapes: _Shapes, inputs: int | None
    ) -> tuple[Encoding, str | None]:
        """Or else the first of all, with the role that does not fit it."""
        tried = []
        for encoding in self._candidates(layout, dict(shapes), inputs):
            wanted = encoding.shapes()
            tried.append((encoding, next((r for r, shape in shapes if not _fits(shape, wanted[r])), None)))
        return min(tried, key=lambda pair: pair[1] is not None)

    def _candidates(
        self, layout: Layout, shapes: Mapping[str, tuple[int, ...]], inputs: int | None
    ) -> Iterator[Encoding]:
        (rows, columns), stated = shapes["codes"], self._quantization
        for bits, (height, width) in stated.schemes:
            bits = {"int8": 8, "fp8": 8, "fp4": 4}.get(layout, bits)
            shape = {
                "awq": (columns * 32 // bits, rows),
                "packed": (rows, inputs or columns * 32 // bits),
                **dict.fromkeys(("gptq", "gptq_v2"), (columns, rows * 32 // bits)),
            }.get(layout, (rows, columns * 8 // bits))
            block = (height or shape[0], width or shape[1])
            if stated.layout:
                is_scattered = stated.is_scattered and "groups" in shapes and block[1] < shape[1]
                yield Encoding(layout, bits, shape, block, stated.has_zeros, is_scattered)
            else:
                yield Encoding(layout, bits, shape, block, "zeros" in shapes, "groups" in shapes)


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Writers differ in whether they keep axes of one."""
    if len(shape) == len(wanted):
        return shape == wanted
    return [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def _entry(stack: Safetensor, index: int, count: int) -> Safetensor:
    """A single value holds for all the entries."""
    if math.prod(stack.shape) == 1:
        return stack
    if stack.shape[0] != count:
        raise CheckpointError(
            f"The tensor {stack.name} is {list(stack.shape)}, but there are {count} experts."
        )
    return stack.entry(index)
