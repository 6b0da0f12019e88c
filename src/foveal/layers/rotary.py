"""Rotary tables from configs. Angles are computed from positions, so no position is too large."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json
from foveal.ops.backend import RotaryTable


def rotary_frequencies(dim: int, theta: float) -> Tensor:
    """[dim / 2], rounded as in training: in float32, and as a reciprocal."""
    return torch.reciprocal(torch.pow(theta, torch.arange(0, dim, 2, dtype=torch.float32) / dim))


def rope_settings(config: Json) -> Json:
    """The old layout (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`), as one."""
    settings = {"rope_theta": config.get("rope_theta") or 10_000.0}
    return settings | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})


def text_rotary(config: Json, head_dim: int) -> RotaryTable:
    """Every frequency on axis 0. Families with several axes replace the table's `axes`."""
    settings = rope_settings(config)
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if settings.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError("partial_rotary_factor is not supported.")
    frequencies = rotary_frequencies(head_dim, float(settings["rope_theta"]))
    gain = 1.0
    if factors := settings.get("frequency_factors"):  # from a GGUF file
        if len(factors) != len(frequencies):
            raise CheckpointError(f"There are {len(factors)} rotary factors for heads of {head_dim}.")
        frequencies = frequencies * torch.tensor(factors)
    if kind == "linear":
        frequencies = frequencies / settings["factor"]
    elif kind == "llama3":
        # Waves that turn few times in the original context are slowed, and those that turn often are kept.
        turns = settings["original_max_position_embeddings"] * frequencies / math.tau
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / settings["factor"], frequencies, kept)
    elif kind == "yarn":
        frequencies, gain = _yarn(frequencies, settings), _yarn_gain(settings)
    elif kind not in ("default", "mrope"):
        raise CheckpointError(
            f"rope_type={kind!r} is not supported (supported: default, linear, llama3, yarn)."
        )
    return RotaryTable(frequencies, torch.zeros(head_dim // 2, dtype=torch.int64), gain)


def _yarn(frequencies: Tensor, settings: Json) -> Tensor:
    """Slows the waves that turn few times in the original context, along a ramp over their numbers."""
    count, context = len(frequencies), settings["original_max_position_embeddings"]
    first, last = (
        count * math.log(context / (math.tau * turns), settings["rope_theta"])
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed = ((torch.arange(count) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / settings["factor"], slowed)


def _yarn_gain(settings: Json) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    growth = 0.1 * math.log(max(1, settings["factor"]))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth


def stretched_context(config: Json) -> int:
    """The positions that YaRN reaches, which a config's `max_position_embeddings` may not say. Else 0."""
    settings = rope_settings(config)
    if (settings.get("rope_type") or settings.get("type")) != "yarn":
        return 0
    return int(settings["original_max_position_embeddings"] * settings["factor"])


def layer_rotary(settings: Json | None, head_dim: int) -> RotaryTable:
    """For decoders whose kinds of layer have settings of their own. With none, nothing turns."""
    if settings is None:
        frequencies = torch.zeros(head_dim // 2)
    elif settings.get("rope_type") == "proportional":
        frequencies = rotary_frequencies(head_dim, float(settings["rope_theta"])) / settings.get("factor", 1)
        frequencies[int(settings.get("partial_rotary_factor", 1) * head_dim // 2) :] = 0
    else:
        return text_rotary({"rope_parameters": settings}, head_dim)
    return RotaryTable(frequencies, torch.zeros(head_dim // 2, dtype=torch.int64))


def interleaved_axes(frequencies: int, sections: Sequence[int]) -> Tensor:
    """Time, row and column take the frequencies in turn, and time takes what is left."""
    axes = torch.zeros(frequencies, dtype=torch.int64)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def sectioned_axes(frequencies: int, sections: Sequence[int]) -> Tensor:
    """Time, row and column each take a run of the frequencies."""
    if sum(sections) != frequencies:
        raise CheckpointError(
            f"mrope_section={list(sections)} must add up to half the head size, {2 * frequencies}."
        )
    return (torch.arange(len(sections)) % 3).repeat_interleave(torch.tensor(sections))


def axial_rotary(head_dim: int, theta: float) -> RotaryTable:
    """A tower's: half of the frequencies turn with the first axis, and the same ones with the second."""
    frequencies = rotary_frequencies(head_dim // 2, theta)
    return RotaryTable(frequencies.repeat(2), torch.arange(2).repeat_interleave(len(frequencies)))
