"""Rectangles on a page."""

from collections.abc import Iterable
from typing import NamedTuple


class Box(NamedTuple):
    """Measured from the page's top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def x(self) -> float:
        """Of its centre."""
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        """Of its centre."""
        return (self.top + self.bottom) / 2

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the pixels that it touches."""
        rows = slice(max(0, int(self.top)), max(0, int(self.bottom) + 1))
        columns = slice(max(0, int(self.left)), max(0, int(self.right) + 1))
        return rows, columns

    def shared_width(self, other: "Box") -> float:
        """It is negative by the gap between two boxes that stand side by side."""
        return min(self.right, other.right) - max(self.left, other.left)

    def shared_height(self, other: "Box") -> float:
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def shared_area(self, other: "Box") -> float:
        return max(0, self.shared_width(other)) * max(0, self.shared_height(other))

    def holds_centre(self, other: "Box") -> bool:
        return self.left <= other.x <= self.right and self.top <= other.y <= self.bottom

    def grown(self, across: float, down: float) -> "Box":
        return Box(self.left - across, self.top - down, self.right + across, self.bottom + down)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def moved(self, across: float, down: float) -> "Box":
        return Box(self.left + across, self.top + down, self.right + across, self.bottom + down)

    def turned(self, degrees: int, width: float, height: float) -> "Box":
        """Its place after a page of that size is turned counterclockwise."""
        box = self
        for _ in range(degrees // 90 % 4):
            box = Box(box.top, width - box.right, box.bottom, width - box.left)
            width, height = height, width
        return box


def around(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))
