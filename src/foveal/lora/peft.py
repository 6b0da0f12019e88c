"""Reads a LoRA adapter as PEFT saves it. Every tensor is applied, or the adapter is refused."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from foveal.core.lora import Adapter
from foveal.errors import CheckpointError
from foveal.loader.checkpoint import Json
from foveal.lora.base_tensors import BaseTensors
from foveal.lora.sites import Site, Sites
from foveal.ops.backend import LowRank

MAX_RANK = 512
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|(magnitude_vector)(?:\.weight)?)")
_NORMED_AT_ONCE = 4096  # rows: a head's would take gigabytes in float32
_MERGE = "Merge the adapter into its base model with PEFT, and load that."
# Each changes what the tensors mean, or the model beneath them.
_REFUSED_SETTINGS = (
    "use_qalora",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
)
# Other initialisations, such as PiSSA, move part of the base weights into the adapter.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter(settings: Json, file: Path, sites: Sites, max_rank: int, base: BaseTensors) -> Adapter:
    _check(settings)
    try:
        tensors = load(file.read_bytes())  # not mapped, as the file may be replaced
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file.name} cannot be read: {error}") from error
    factors, replaced = _sorted_out(tensors, settings, sites, base)

    parts: dict[int, list[tuple[Site, LowRank]]] = defaultdict(list)
    for (name, module), own in sorted(factors.items()):
        site = sites.by_name[name]
        update = _update(module, own, site, settings, max_rank)
        if settings.get("use_dora"):
            weight = replaced[key] if (key := f"{name}.weight") in replaced else base.get(key)
            update = _with_magnitude(module, update, own["magnitude_vector"], weight)
        parts[site.index].append((site, update))
    updates = {index: _fused(each) for index, each in sorted(parts.items())}
    in_tower = {index: update for index, update in updates.items() if index not in sites.of_decoder}
    of_tower = {name: tensor for name, tensor in replaced.items() if name not in sites.embeddings}
    return Adapter(
        _digest(updates, replaced),
        _digest(in_tower, of_tower) if in_tower or of_tower else b"",
        updates,
        of_tower,
        {role: replaced[name] for name, role in sites.embeddings.items() if name in replaced},
    )


def _sorted_out(
    tensors: Mapping[str, Tensor], settings: Json, sites: Sites, base: BaseTensors
) -> tuple[dict[tuple[str, str], dict[str, Tensor]], dict[str, Tensor]]:
    """Each layer's factors, by our name for it and PEFT's, and the tensors that replace the model's."""
    factors: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    replaced, left = {}, []
    whole_modules = [f"{module}." for module in settings.get("modules_to_save") or ()]
    if whole_modules and settings.get("ensure_weight_tying"):  # both are saved, though only one is listed
        whole_modules += ["embed_tokens.", "lm_head."]
    for key, tensor in sorted(tensors.items()):
        saved = key.removeprefix("base_model.model.")
        match = _FACTOR.fullmatch(saved)
        name = sites.find(match[1] if match else saved.replace(".base_layer.", "."))
        if match and name in sites.by_name and (match[2] or settings.get("use_dora")):
            factors[name, match[1]][match[2] or match[3]] = tensor
        elif match or name not in sites.tensors:
            left.append(key)
        elif torch.equal(base.get(name).to(tensor.dtype), tensor):
            continue  # beside an adapter of the head, PEFT saves the unchanged embeddings too
        elif any(module in saved for module in whole_modules) and name not in sites.fixed_tensors:
            replaced[name] = _replacement(saved, tensor, sites.tensors[name].shape)
        else:
            left.append(key)
    if left or not (factors or replaced):
        more = f" and {len(left) - 5} more" if left[5:] else ""
        raise CheckpointError(
            f"these tensors cannot be applied: {', '.join(left[:5]) or '(there are none)'}{more}. {_MERGE}"
        )
    return factors, replaced


def _replacement(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if list(tensor.shape) != list(shape):
        raise CheckpointError(f"{name} is {list(tensor.shape)}, but the model's is {list(shape)}. {_MERGE}")
    if not tensor.is_floating_point() or not tensor.isfinite().all():
        raise CheckpointError(f"{name} is not finite floating-point numbers")
    return tensor


def _check(settings: Json) -> None:
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"peft_type={settings.get('peft_type')!r} is not supported (supported: LORA)")
    if not isinstance(settings.get("modules_to_save") or [], list):
        raise CheckpointError("adapter_config.json misstates modules_to_save, which must be a list")
    for name in _REFUSED_SETTINGS:
        if settings.get(name):
            raise CheckpointError(f"{name} is not supported")
    if (init := settings.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"init_lora_weights={init!r} changes the base model; convert it to plain LoRA with PEFT"
        )


def _update(module: str, factors: Mapping[str, Tensor], site: Site, settings: Json, max_rank: int) -> LowRank:
    if len(factors) < (3 if settings.get("use_dora") else 2):
        held = " and ".join(f"lora_{name}" for name in factors)
        raise CheckpointError(f"{module} has only {held}, with use_dora={bool(settings.get('use_dora'))}")
    # A convolution's factors have its kernel's axes too.
    shrink, expand = ((x.flatten(1) if x.ndim > 2 else x).float() for x in (factors["A"], factors["B"]))
    try:
        rank, alpha = (
            _setting(settings, "r", "rank_pattern", module),
            _setting(settings, "lora_alpha", "alpha_pattern", module),
        )
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (TypeError, ValueError, AttributeError, ZeroDivisionError, re.error) as error:
        raise CheckpointError(
            f"adapter_config.json misstates a rank, an alpha or a pattern: {error}"
        ) from error
    if (shrink.shape, expand.shape) != ((rank, site.inputs), (site.outputs, rank)):
        raise CheckpointError(
            f"{module} has factors of {list(shrink.shape)} and {list(expand.shape)}, but this model and "
            f"rank need {[rank, site.inputs]} and {[site.outputs, rank]}"
        )
    if rank > max_rank:
        raise CheckpointError(f"{module} has rank {rank}, but max_lora_rank is {max_rank}")
    update = LowRank(shrink, expand * scale)
    if not all(factor.isfinite().all() for factor in (update.shrink, update.expand)):
        raise CheckpointError(f"{module} is not finite")
    return update


def _with_magnitude(module: str, update: LowRank, magnitude: Tensor, weight: Tensor) -> LowRank:
    """DoRA scales each row of the updated weight to the length that it has learned."""
    shrink, expand, _ = update
    if magnitude.numel() != len(expand):
        raise CheckpointError(f"{module} has {magnitude.numel()} magnitudes for {len(expand)} outputs")
    blocks = zip(*(torch.split(x, _NORMED_AT_ONCE) for x in (weight.flatten(1), expand)), strict=True)
    lengths = torch.cat([(rows.float() + own @ shrink).norm(dim=1) for rows, own in blocks])
    scale = magnitude.flatten().float() / lengths
    if not scale.isfinite().all():
        raise CheckpointError(f"{module} is not finite")
    return update._replace(scale=scale)


def _setting(settings: Json, name: str, patterns: str, module: str) -> float:
    """The first pattern that matches the end of the module's name wins."""
    matches = (
        value
        for key, value in (settings.get(patterns) or {}).items()
        if re.fullmatch(rf"(.*\.)?(?:{key})", module)
    )
    value: float = next(matches, settings.get(name, 8))
    return value


def _fused(parts: list[tuple[Site, LowRank]]) -> LowRank:
    """Layers that the model fused share one update, in which each has its own block of `expand`."""
    blocks = [
        torch.nn.functional.pad(expand, (0, 0, site.first, site.fused_outputs - site.first - site.outputs))
        for site, (_, expand, _) in parts
    ]
    scale = None
    for site, (_, _, own) in parts:
        if own is not None:
            scale = torch.ones(site.fused_outputs) if scale is None else scale
            scale[site.first : site.first + site.outputs] = own
    return LowRank(torch.cat([shrink for _, (shrink, _, _) in parts]), torch.cat(blocks, dim=1), scale)


def _digest(updates: Mapping[int, LowRank], replaced: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    factors = (((index, part), x) for index, update in updates.items() for part, x in enumerate(update))
    for key, tensor in (*factors, *sorted(replaced.items())):
        if tensor is not None:
            digest.update(repr((key, tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.digest()
