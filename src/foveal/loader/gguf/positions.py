"""How a GGUF decoder turns its queries and keys, as `rope_parameters`."""

from typing import TYPE_CHECKING, Any

from foveal.loader.checkpoint import Json
from foveal.loader.gguf.parts import Part

if TYPE_CHECKING:
    from foveal.loader.gguf.header import Header

DIVISORS = "rope_freqs.weight"  # one for each frequency
_STILL = 1e20  # a divisor beyond this stands for a frequency of zero
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    **{f"yarn_{name}": name for name in ("beta_fast", "beta_slow", "truncate")},
}


def rope_parameters(fields: dict[str, Any], header: "Header", text: Json) -> dict[str, Any]:
    """Takes what it reads out of `fields`. The defaults are llama.cpp's."""
    kind, older = fields.pop("rope.scaling.type", "linear"), fields.pop("rope.scale_linear", 0)
    factor = fields.pop("rope.scaling.factor", older) or 1.0
    is_plain = kind == "none" or (kind == "linear" and factor == 1)
    rope = {
        "rope_theta": fields.pop("rope.freq_base", 10_000.0),
        "rope_type": "default" if is_plain else kind,
        "factor": factor,
        "partial_rotary_factor": fields.pop("rope.dimension_count", text["head_dim"]) / text["head_dim"],
        "original_max_position_embeddings": text["max_position_embeddings"],
    }
    rope |= {name: fields.pop(key) for end, name in _YARN.items() if (key := f"rope.scaling.{end}") in fields}
    if sections := fields.pop("rope.dimension_sections", None):
        rope["mrope_section"] = sections[:3]
    return rope | frequency_factors(header)


def frequency_factors(header: "Header") -> dict[str, list[float]]:
    """The converter works out rules such as Llama 3.1's, and keeps only their result."""
    if DIVISORS not in header.tensors:
        return {}
    divisors = Part.of(header.tensors[DIVISORS]).values()
    return {"frequency_factors": [1 / each if each < _STILL else 0.0 for each in divisors]}
