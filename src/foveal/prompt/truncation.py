"""Cuts a prompt to a number of tokens. A cut never goes through an image or a video."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

from foveal.prompt.placeholders import Outline, expansion
from foveal.prompt.processor import MediaPlan, Processor
from foveal.tokenizer.escapes import SLOT
from foveal.tokenizer.tokenizer import SLOT_ID, Tokenizer


class Truncation(NamedTuple):
    tokens: int  # to keep; -1 for as many as leave room for the answer
    side: Literal["left", "right"]  # that which is cut off
    spared: Outline | None = None  # the same prompt with another text in place of all that may be cut


def truncated(
    outline: Outline,
    plans: Sequence[MediaPlan | None],
    truncation: Truncation,
    processor: Processor,
    tokenizer: Tokenizer,
) -> tuple[list[int], list[MediaPlan | None]]:
    """The outline's compact ids that are kept, and the plans of the items that are. No ids if none can be."""
    ids = outline.compact(plans, tokenizer)
    rows = (slot.rows for plan in plans if plan for slot in plan.slots)
    before = [0, *accumulate(next(rows) if token_id == SLOT_ID else 1 for token_id in ids)]  # once expanded
    if (excess := before[-1] - truncation.tokens) <= 0:
        return ids, list(plans)
    # The tokens that the tokenizer puts around a text stay: an embedding may be read at the last of them.
    added = tokenizer.encode(SLOT, add_special_tokens=outline.add_special_tokens)
    first, last = added.index(SLOT_ID), len(ids) - added[::-1].index(SLOT_ID)
    if spared := truncation.spared:
        others = spared.compact(plans[: len(spared.holes)], tokenizer)
        first = max(first, _alike(ids, others))
        last = min(last, len(ids) - _alike(ids[::-1], others[::-1]))
    extents = _extents(outline, ids, plans, processor, tokenizer)
    if truncation.side == "left":
        start, end = bisect_left(before, before[first] + excess), last
        start = next((stop for begin, stop in extents.values() if begin < start < stop), start)
    else:
        start, end = first, bisect_right(before, before[last] - excess) - 1
        end = next((begin for begin, stop in extents.values() if begin < end < stop), end)
    if start >= end:
        return [], [None] * len(plans)
    kept = {item for item, (begin, stop) in extents.items() if stop <= first or start <= begin < stop <= end}
    return [*ids[:first], *ids[start:end], *ids[last:]], [
        plan if item in kept else None for item, plan in enumerate(plans)
    ]


def _alike(ids: Sequence[int], others: Sequence[int]) -> int:
    """How many they begin with alike."""
    return sum(takewhile(bool, map(operator.eq, ids, others)))


def _extents(
    outline: Outline,
    ids: list[int],
    plans: Sequence[MediaPlan | None],
    processor: Processor,
    tokenizer: Tokenizer,
) -> dict[int, tuple[int, int]]:
    """Where each item begins and ends among the compact ids, with its brackets and the text between units."""
    slots = [index for index, token_id in enumerate(ids) if token_id == SLOT_ID]
    extents, taken, stop = {}, 0, 0
    for item, plan in enumerate(plans):
        if plan:
            own = tokenizer.encode(expansion(plan))
            # Its outer text may have merged with a neighbour's, so it is counted from its slots.
            begin = max(stop, slots[taken] - own.index(SLOT_ID))
            taken += len(plan.slots)
            following = slots[taken] if taken < len(slots) else len(ids)
            stop = min(following, slots[taken - 1] + 1 + own[::-1].index(SLOT_ID))
            opening, closing = map(tokenizer.encode, processor.marker_brackets(outline.holes[item]))
            if ids[begin - len(opening) : begin] == opening and ids[stop : stop + len(closing)] == closing:
                begin, stop = begin - len(opening), stop + len(closing)
            extents[item] = begin, stop
    return extents
