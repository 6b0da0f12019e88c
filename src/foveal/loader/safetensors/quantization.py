"""Reads `quantization_config`, and finds the tensors of each quantised matrix, from their shapes alone.

A module is quantised if its tensors say so, since the lists of those left out name them in many ways.
"""

import math
from collections.abc import Mapping
from typing import Any

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json, reading
from foveal.loader.safetensors.encodings import Encoding, Layout
from foveal.loader.safetensors.files import QuantizedMatrix, Safetensor
from foveal.loader.tensors import OpenFiles, StoredTensor

_OF_AWQ_AND_GPTQ = {"qweight": "codes", "scales": "scales", "qzeros": "zeros", "g_idx": "groups"}
_OF_OTHERS = {
    **dict.fromkeys(("weight", "weight_packed"), "codes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv"), "scales"),
    "weight_zero_point": "zeros",
    "weight_g_idx": "groups",
    "weight_shape": "shape",
}
_ROLES = {
    "awq": _OF_AWQ_AND_GPTQ,
    "gptq": _OF_AWQ_AND_GPTQ,
    "fp8": _OF_OTHERS,
    "compressed-tensors": _OF_OTHERS,
}
# Activations and the KV cache keep 16 bits, and so need none of these.
_UNUSED = (".input_scale", ".input_zero_point", ".output_scale", ".q_scale", ".k_scale", ".v_scale")
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


def quantization_of(config: Json) -> Json | None:
    """Refuses one that cannot be read, before any weights are fetched."""
    if not (settings := config.get("quantization_config")):
        return None
    with reading("config.json's quantization_config"):
        _require("quant_method", method := settings.get("quant_method"), *_ROLES)
        if method == "awq":
            _require("version", str(settings.get("version") or "gemm").lower(), "gemm")
            _require("bits", settings.get("bits"), 4)
        elif method == "gptq":
            _require("checkpoint_format", _gptq_format(settings), "gptq", "gptq_v2")
            _require("bits", settings.get("bits"), 4, 8)
            _require("dynamic", any((settings.get("dynamic") or {}).values()) or None, None)
        elif method == "compressed-tensors":
            _require("transform_config", bool(settings.get("transform_config")) or None, None)
            _require(
                "sparsity_config", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense"
            )
            for group in settings["config_groups"].values():
                _require("format", group.get("format") or settings["format"], *_FORMATS)
                kind = "{type}{num_bits}".format_map(
                    {"type": "int", "num_bits": 8} | (group.get("weights") or {})
                )
                _require("type of weights", kind, "int4", "int8", "float8")
    return dict(settings)


def joined(sources: Mapping[str, Safetensor], settings: Json | None) -> dict[str, StoredTensor]:
    """With the tensors of each quantised module as one, under the name of its `weight`."""
    result = dict(sources)
    matrices = {}
    if settings:
        roles = _ROLES[settings["quant_method"]]
        result = {name: source for name, source in sources.items() if not name.endswith(_UNUSED)}
        ends = (name.rpartition(".") for name in sources)
        for module in dict.fromkeys(module for module, _, end in ends if end != "weight" and end in roles):
            parts = {
                role: result.pop(f"{module}.{end}")
                for end, role in roles.items()
                if f"{module}.{end}" in result
            }
            matrices[f"{module}.weight"] = _matrix(module, parts, settings)
    for source in result.values():
        if source.dtype.startswith("F8"):
            raise CheckpointError(
                f"The tensor {source.name} is FP8, but has no scale in a form that is read."
            )
    return {**result, **matrices}


def _require(field: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        what = f"has a {field}, which" if allowed == (None,) else f"has the {field} {value!r}, which"
        choices = "" if allowed == (None,) else f" (supported: {', '.join(map(str, allowed))})"
        raise CheckpointError(f"quantization_config {what} is not supported{choices}.")


def _gptq_format(settings: Json) -> Any:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _matrix(module: str, parts: dict[str, Safetensor], settings: Json) -> QuantizedMatrix:
    needed = {"codes", "scales", *["zeros"] * (settings["quant_method"] in ("awq", "gptq"))}
    if missing := needed - parts.keys():
        raise CheckpointError(f"The quantised layer {module} lacks its {' and '.join(sorted(missing))}.")
    with reading(f"The quantised layer {module}, or quantization_config,"):
        encoding = _encoding(parts, settings)
    parts.pop("shape", None)
    for role, part in parts.items():
        shape = encoding.shapes()[role]
        if [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(
                f"The tensor {part.name} is {list(part.shape)}, "
                f"but quantization_config implies {list(shape)}."
            )
    codes = parts["codes"]
    if codes.dtype != (dtype := {"int8": "I8", "fp8": "F8_E4M3"}.get(encoding.layout, "I32")):
        raise CheckpointError(f"The tensor {codes.name} is {codes.dtype}, but its format has {dtype}.")
    return QuantizedMatrix(encoding, parts)


def _encoding(parts: Mapping[str, Safetensor], settings: Json) -> Encoding:
    (rows, columns), method = parts["codes"].shape, settings["quant_method"]
    layout: Layout
    if method in ("awq", "gptq"):
        bits, group = settings["bits"], settings.get("group_size", 128)
        shape = (columns * 8, rows) if method == "awq" else (columns, rows * 32 // bits)
        layout = "awq" if method == "awq" else _gptq_format(settings)
        has_zeros = method == "awq" or not settings.get("sym", True)
        is_scattered = bool(settings.get("desc_act")) and not settings.get("static_groups") and group > 0
        return Encoding(layout, bits, shape, (1, group if group > 0 else shape[1]), has_zeros, is_scattered)

    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    layout, bits, shape = "int8" if parts["codes"].dtype == "I8" else "fp8", 8, (rows, columns)
    if parts["codes"].name.endswith("packed"):
        outputs, inputs = parts["shape"].read(OpenFiles()).tolist()
        widths = sorted({scheme.get("num_bits", 8) for scheme in schemes})
        bits = next((bits for bits in widths if -(-inputs * bits // 32) == columns), widths[0])
        layout, shape = "packed", (outputs, inputs)
    # The first block that gives as many scales as there are: as the config states, a row, or the whole.
    stated = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    stated += [(1, size) for scheme in schemes if (size := scheme.get("group_size") or 0) > 0]
    blocks = [*((block[0], block[1]) for block in stated if block), (1, shape[1]), shape]
    options = [Encoding(layout, bits, shape, block, "zeros" in parts, "groups" in parts) for block in blocks]
    count = math.prod(parts["scales"].shape)
    return next((each for each in options if math.prod(each.blocks) == count), options[0])
