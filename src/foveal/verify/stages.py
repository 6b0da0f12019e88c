"""Each stage's measure and bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Finding:
    stage: str
    measure: str
    figure: float
    bound: float
    detail: str = ""  # where to look, if it fails

    @property
    def passed(self) -> bool:
        return self.figure <= self.bound  # false for NaN


class Bounds(NamedTuple):
    features: float
    kl: float | None  # None where the logits themselves are compared


FLOAT32, INT16 = Bounds(1e-4, None), Bounds(1e-2, 1e-4)
HALF = Bounds(1e-1, 1e-2)  # bfloat16 and float16, in which every activation is rounded


def token_ids(ours: Sequence[int], theirs: Sequence[int], spelled: Callable[[int], str]) -> Finding:
    differences = [
        (index, *pair) for index, pair in enumerate(zip_longest(ours, theirs)) if pair[0] != pair[1]
    ]
    detail = ""
    if differences:
        index, *pair = differences[0]
        first, second = ("nothing" if token_id is None else spelled(token_id) for token_id in pair)
        detail = f"at {index}, foveal has {first} and transformers {second}"
        detail += f", in prompts of {len(ours)} and {len(theirs)} tokens"
    return Finding("token ids", "ids that differ", len(differences), 0, detail)


def pixels(ours: Tensor, theirs: Tensor, *, at_our_size: bool) -> Finding:
    measure = "levels, at foveal's size" if at_our_size else "levels of 255"
    return _measured("pixels", measure, _largest_error, 0, [ours], [theirs])


def vision_features(ours: Sequence[Tensor], theirs: Sequence[Tensor], bounds: Bounds) -> Finding:
    return _measured("vision features", "relative error", _relative_error, bounds.features, ours, theirs)


def logits(ours: Tensor, theirs: Tensor, bounds: Bounds) -> Finding:
    if bounds.kl is None:
        return _measured("logits", "largest error", _largest_error, 1e-3, [ours], [theirs])
    return _measured("logits", "mean KL", _mean_kl, bounds.kl, [ours], [theirs])


def _measured(
    stage: str,
    measure: str,
    error: Callable[[Tensor, Tensor], Tensor],
    bound: float,
    ours: Sequence[Tensor],
    theirs: Sequence[Tensor],
) -> Finding:
    """The worst of the pairs, so that many right units cannot hide a wrong one."""
    pairs = list(zip(ours, theirs, strict=True))
    for first, second in pairs:
        if first.shape != second.shape:
            detail = f"foveal's shape is {list(first.shape)}, and transformers' {list(second.shape)}"
            return Finding(stage, measure, math.inf, bound, detail)
    errors = torch.stack([error(*pair) for pair in pairs])
    detail = f"unit {int(errors.argmax()) + 1} of {len(pairs)} is the furthest off" if len(pairs) > 1 else ""
    return Finding(stage, measure, float(errors.max()), bound, detail)


def _largest_error(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).abs().max()


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    return ((ours - theirs).square().sum() / theirs.square().sum()).sqrt()


def _mean_kl(ours: Tensor, theirs: Tensor) -> Tensor:
    ours, theirs = (torch.log_softmax(x.double(), dim=-1) for x in (ours, theirs))
    return (theirs.exp() * (theirs - ours)).sum(dim=-1).mean()
