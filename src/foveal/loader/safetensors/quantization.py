"""Reads `quantization_config`: which encodings the checkpoint's quantised matrices may have.

Configs name their modules in many ways, and often not as the tensors do. So no such name is read: a module is
quantised if its tensors say so, and has the first stated encoding that their shapes fit.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json, reading
from foveal.loader.safetensors.encodings import Layout

ALL = 0  # as a side of a block
_OF_AWQ_AND_GPTQ = {"qweight": "codes", "scales": "scales", "qzeros": "zeros", "g_idx": "groups"}
_OF_OTHERS = {
    **dict.fromkeys(("weight", "weight_packed"), "codes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv"), "scales"),
    "weight_zero_point": "zeros",
    "weight_g_idx": "groups",
    "weight_shape": "shape",
    "weight_global_scale": "divisor",
    "weight_scale_2": "factor",
}
_FORMATS = [
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    *("mixed-precision", "dense"),
]
_WEIGHT_TYPES = (*(f"int{bits}" for bits in range(2, 9)), "float4", "float8")
_TRANSFORMS = ("transform_config", "rotation_config", "hadamard_config", "spinquant_config")
_FLOAT_BITS = 16  # as the width of a module that was left out


class Scheme(NamedTuple):
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale


class Quantization(NamedTuple):
    schemes: Sequence[Scheme]
    layout: Layout | None = None  # where the type of the codes does not tell it
    has_zeros: bool = False  # this and the next count only beside a `layout`
    is_scattered: bool = False

    @property
    def roles(self) -> Mapping[str, str]:
        """By the ends of the tensors' names."""
        return _OF_AWQ_AND_GPTQ if self.layout else _OF_OTHERS


@reading("config.json's quantization_config")
def quantization_of(settings: Json) -> Quantization | None:
    """Refuses one that cannot be read. The matrices of bitsandbytes describe themselves, and have none."""
    _require("quant_method", method := settings.get("quant_method"), *_READERS, "bitsandbytes")
    if method == "bitsandbytes":
        return None
    for field in _TRANSFORMS:
        if settings.get(field):
            raise CheckpointError(f"quantization_config has a {field}, which is not supported.")
    return _READERS[str(method)](settings)


def _awq(settings: Json) -> Quantization:
    _require("version", str(settings.get("version") or "gemm").lower(), "gemm")
    return _grouped("awq", settings, settings.get("dynamic"))


def _gptq(settings: Json) -> Quantization:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("checkpoint_format", layout, "gptq", "gptq_v2")
    return _grouped("gptq" if layout == "gptq" else "gptq_v2", settings, settings.get("dynamic"))


def _auto_round(settings: Json) -> Quantization:
    """Its own packing is GPTQ's second version. Older configs name the packing as their back end."""
    _require("data_type", settings.get("data_type") or "int", "int", "int_sym", "int_asym")
    named = (settings.get(field) for field in ("packing_format", "backend"))
    packing = next((name for name in named if name and name != "auto"), "gptq").replace("gptqmodel", "")
    layout: Layout = "awq" if "awq" in packing else "gptq" if "gptq" in packing else "gptq_v2"
    return _grouped(layout, settings, settings.get("extra_config"))


def _grouped(layout: Layout, settings: Json, by_module: Mapping[str, Json | None] | None) -> Quantization:
    stated = [{**settings, **(own or {})} for own in ({}, *(by_module or {}).values())]
    stated = [each for each in stated if each.get("bits") is None or each["bits"] < _FLOAT_BITS]
    for each in stated:
        _require("bits", each.get("bits"), *([4] if layout == "awq" else [2, 3, 4, 8]))
    widths = dict.fromkeys(each["bits"] for each in stated)
    groups = dict.fromkeys(max(ALL, each.get("group_size", 128)) for each in stated)
    return Quantization(
        [Scheme(bits, (1, group)) for bits, group in product(widths, groups)],
        layout,
        has_zeros=layout == "awq" or not all(each.get("sym", True) for each in stated),
        is_scattered=any(each.get("desc_act") and not each.get("static_groups") for each in stated),
    )


def _compressed_tensors(settings: Json) -> Quantization:
    _require("sparsity_config", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        _require("format", group.get("format") or settings.get("format") or "dense", *_FORMATS)
        weights: Json = {"type": "int", "num_bits": 8} | (group.get("weights") or {})
        _require("type of weights", "{type}{num_bits}".format_map(weights), *_WEIGHT_TYPES)
        block = weights.get("block_structure") or (1, max(ALL, weights.get("group_size") or ALL))
        schemes += _with_coarser(weights["num_bits"], block)
    return Quantization(schemes)


def _fp8(settings: Json) -> Quantization:
    return Quantization(_with_coarser(8, settings.get("weight_block_size") or (ALL, ALL)))


def _model_optimizer(settings: Json) -> Quantization:
    known = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "MIXED_PRECISION"
    _require("quant_algo", settings.get("quant_algo"), *known)
    return Quantization([Scheme(4, (1, 16)), *_fp8(settings).schemes])


def _with_coarser(bits: int, block: Sequence[int]) -> list[Scheme]:
    """A config need not say that there is a scale for each row, each column or the whole matrix."""
    height, width = block
    return [Scheme(bits, each) for each in ((height, width), (1, ALL), (ALL, 1), (ALL, ALL))]


def _require(field: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise CheckpointError(
            f"quantization_config has the {field} {value!r}, which is not supported "
            f"(supported: {', '.join(map(str, allowed))})."
        )


_READERS = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _model_optimizer,
}
