"""Reads a LoRA adapter as PEFT saves it. Every tensor is applied, or the adapter is refused."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor

from foveal.checkpoint import Checkpoint, Json
from foveal.errors import CheckpointError
from foveal.lora.request import Adapter
from foveal.lora.sites import Site, Sites
from foveal.ops.backend import LowRank

MAX_RANK = 512
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each changes what the tensors mean, or the model beneath them.
_REFUSED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
)
# Other initialisations, such as PiSSA, move part of the base weights into the adapter.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter(settings: Json, file: Path, sites: Sites, max_rank: int, base: Checkpoint) -> Adapter:
    _check(settings)
    try:
        tensors = load(file.read_bytes())  # not mapped, as the file may be replaced
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file.name} cannot be read: {error}") from error
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    left = []
    for name, tensor in tensors.items():
        if (match := _FACTOR.fullmatch(name)) and sites.find(match[1]):
            factors[match[1]][match[2]] = tensor
        elif not _repeats_the_base(name, tensor, base, sites):
            left.append(name)
    if left or not factors:
        more = f" and {len(left) - 5} more" if left[5:] else ""
        raise CheckpointError(
            f"these tensors cannot be applied: {', '.join(sorted(left)[:5]) or '(there are none)'}{more}"
        )

    parts: dict[int, list[tuple[Site, LowRank]]] = defaultdict(list)
    for module, pair in sorted(factors.items()):
        site = sites.find(module)
        assert site is not None
        parts[site.index].append((site, _update(module, pair, site, settings, max_rank)))
    updates = {index: _fused(each) for index, each in sorted(parts.items())}
    in_tower = {index: update for index, update in updates.items() if index not in sites.of_decoder}
    return Adapter(_digest(updates), _digest(in_tower) if in_tower else b"", updates)


def _repeats_the_base(name: str, tensor: Tensor, base: Checkpoint, sites: Sites) -> bool:
    """Beside an adapter of the output head, PEFT saves the unchanged embeddings too."""
    name = sites.canonical(name.removeprefix("base_model.model.").replace(".base_layer.", "."))
    paths: dict[str, tuple[Path, str]] = {}
    for path in base.weight_files():
        with safe_open(path, "pt") as file:
            paths |= {sites.canonical(stored): (path, stored) for stored in file.keys()}  # noqa: SIM118
    if name.endswith("lm_head.weight") and name not in paths:  # it is tied
        name = next((other for other in paths if other.endswith("embed_tokens.weight")), name)
    if name not in paths:
        return False
    with safe_open(paths[name][0], "pt") as file:
        return torch.equal(file.get_tensor(paths[name][1]).to(tensor.dtype), tensor)


def _check(settings: Json) -> None:
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"peft_type={settings.get('peft_type')!r} is not supported (supported: LORA)")
    for name in _REFUSED_SETTINGS:
        if settings.get(name):
            raise CheckpointError(f"{name} is not supported")
    if (init := settings.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"init_lora_weights={init!r} changes the base model; convert it to plain LoRA with PEFT"
        )


def _update(module: str, pair: Mapping[str, Tensor], site: Site, settings: Json, max_rank: int) -> LowRank:
    if len(pair) < 2:
        raise CheckpointError(f"{module} has only lora_{next(iter(pair))}")
    # A convolution's factors have its kernel's axes too.
    shrink, expand = ((x.flatten(1) if x.ndim > 2 else x).float() for x in (pair["A"], pair["B"]))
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
    if not all(factor.isfinite().all() for factor in update[:2]):
        raise CheckpointError(f"{module} is not finite")
    return update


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
    return LowRank(torch.cat([shrink for _, (shrink, _, _) in parts]), torch.cat(blocks, dim=1))


def _digest(updates: Mapping[int, LowRank]) -> bytes:
    digest = hashlib.sha256()
    for index, update in updates.items():
        digest.update(repr((index, len(update.shrink), update.scale is None)).encode())
        for tensor in update:
            if tensor is not None:
                digest.update(tensor.numpy().data)
    return digest.digest()
