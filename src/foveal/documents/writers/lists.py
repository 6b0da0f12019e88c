"""What the writers share about lists."""

import re
from collections.abc import Iterator

from foveal.documents.blocks import LIST_KINDS, Block, Flow
from foveal.documents.page import ReadPage
from foveal.parsers.elements import Element

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})[.)]?")


def runs_of(flow: Flow) -> Iterator[Flow]:
    """Each list, with the starts of pages within it, and everything else alone."""
    start = 0
    while start < len(flow):
        end = start + 1
        for place in range(end, len(flow) if _is_item(flow[start]) else end):
            if _is_item(flow[place]):
                end = place + 1
            elif isinstance(flow[place], Block):
                break
        yield flow[start:end]
        start = end


def number_of(item: Element) -> int | None:
    number = _NUMBER.fullmatch(item.marker)
    return int(number[1]) if number else None


def label_of(item: Element) -> str:
    """A marker such as "(a)", which a list cannot make, and which so begins the item's text."""
    is_label = item.kind == "list_item" and number_of(item) is None and any(map(str.isalnum, item.marker))
    return f"{item.marker} " if is_label and item.marker != "o" else ""  # Word prints a bullet as "o".


def _is_item(block: Block | ReadPage) -> bool:
    return isinstance(block, Block) and block.element.kind in LIST_KINDS
