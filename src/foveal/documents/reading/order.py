"""The order in which a page is read, as far as the places of its parts tell."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple, TypeVar

from foveal.utils.boxes import Box

_Item = TypeVar("_Item")


class _Part(NamedTuple):
    place: int
    box: Box
    is_tall: bool
    rank: float | None


def reading_order(
    boxes: Sequence[Box],
    line_height: float,
    *,
    is_right_to_left: bool = False,
    ranks: Sequence[float | None] = (),
) -> list[int]:
    """Cuts the page along its white space. Columns go first, unless they hold only labels and values.

    `ranks` are the parts' places in the file. They decide whether short lines are read across or down.
    """
    parts = []
    for place, (box, rank) in enumerate(zip_longest(boxes, ranks)):
        core = box.grown(-min(box.width / 4, line_height / 5), -min(box.height / 4, line_height / 5))
        core = core._replace(left=-core.right, right=-core.left) if is_right_to_left else core
        parts.append(_Part(place, core, box.height > 1.8 * line_height, rank))
    ordered, pending = [], [parts]
    while pending:
        groups = _cut(part := pending.pop())
        if len(groups) > 1:
            pending += reversed(groups)
        else:
            ordered += sorted(part, key=lambda each: (each.box.top, each.box.left))
    return [each.place for each in ordered]


def merged(
    ordered: list[_Item],
    others: list[_Item],
    box_of: Callable[[_Item], Box],
    order_of: Callable[[list[Box]], list[int]],
) -> list[_Item]:
    """Each of the others goes after whatever stands before it on the page. The first keep their own order."""
    if not others:
        return ordered
    items = ordered + others
    followers: dict[int, list[_Item]] = defaultdict(list)
    last = -1
    for place in order_of([box_of(item) for item in items]):
        if place < len(ordered):
            last = place
        else:
            followers[last].append(items[place])
    return followers[-1] + [each for place, item in enumerate(ordered) for each in (item, *followers[place])]


def _cut(parts: list[_Part]) -> list[list[_Part]]:
    columns, bands = _columns(parts), _groups(parts, lambda box: (box.top, box.bottom))
    if len(bands) < 2 or sum(any(each.is_tall for each in column) for column in columns) > 1:
        return columns
    if len(columns) > 1 and _follow_in_file(columns) and not _are_rows(bands):
        return columns
    # Paragraphs of two columns may happen to end at one height, which does not end the columns.
    stretches = [bands[0]]
    for band in bands[1:]:
        if 1 < len(_columns(stretches[-1])) <= len(_columns(stretches[-1] + band)):
            stretches[-1] = stretches[-1] + band
        else:
            stretches.append(band)
    return stretches if len(stretches) > 1 else bands


def _follow_in_file(groups: list[list[_Part]]) -> bool:
    ranks = [[part.rank for part in group if part.rank is not None] for group in groups]
    return all(ranks) and all(max(first) < min(second) for first, second in pairwise(ranks))


def _are_rows(bands: list[list[_Part]]) -> bool:
    """A form's file has all its labels first, and then all that was filled in."""
    return sum(len(band) > 1 for band in bands) > 2


def _columns(parts: list[_Part]) -> list[list[_Part]]:
    return _groups(parts, lambda box: (box.left, box.right))


def _groups(parts: list[_Part], extent: Callable[[Box], tuple[float, float]]) -> list[list[_Part]]:
    groups: list[list[_Part]] = []
    reach = 0.0
    for part in sorted(parts, key=lambda each: extent(each.box)):
        start, end = extent(part.box)
        if not groups or start > reach:
            groups.append([])
            reach = end
        groups[-1].append(part)
        reach = max(reach, end)
    return groups
