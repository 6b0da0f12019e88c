"""Confines a failure to the request that caused it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foveal.utils.notices import logger

_Member = TypeVar("_Member")


def require_finite(values: Tensor, what: str) -> None:
    # Between two passes over the weights all code is cold, and NumPy has much less of it than PyTorch.
    is_plain = values.is_cpu and values.dtype == torch.float32
    if not (np.isfinite(values.numpy()) if is_plain else values.isfinite()).all():
        raise ValueError(f"{what} is not finite")


def together_or_singly(
    work: Callable[[Sequence[_Member]], None], members: Sequence[_Member]
) -> list[tuple[_Member, str]]:
    """Gives the members that fail even alone, with the cause."""
    if not members:
        return []
    try:
        work(members)
        return []
    except Exception as error:
        logger.debug("A batch of %d failed.", len(members), exc_info=True)
        cause = str(error) or type(error).__name__
    if len(members) == 1:
        return [(members[0], cause)]
    return [failure for member in members for failure in together_or_singly(work, [member])]
