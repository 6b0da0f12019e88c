"""Dynamic resolution: a picture keeps its shape, in whole tokens, within limits on its area."""

import math
from typing import NamedTuple, Self

from foveal.errors import MediaError, RequestError
from foveal.loader.checkpoint import Json
from foveal.options import checks
from foveal.prompt.processor import Options

_LONGEST_RATIO = 200
_LARGEST_LIMIT = 1e12


class Limits(NamedTuple):
    """In pixels. The settings `shortest_edge` and `longest_edge` are areas too, despite their names."""

    least: float
    most: float

    def with_size(self, options: Options) -> Self:
        size = checks.mapping("size", options.get("size"), ("shortest_edge", "longest_edge"))
        return self._with(*(_limit(size, name, "size.") for name in ("shortest_edge", "longest_edge")))

    def with_pixels(self, options: Options) -> Self:
        return self._with(*(_limit(options, name) for name in ("min_pixels", "max_pixels")))

    def with_settings(self, settings: Json) -> Self:
        """A checkpoint's, in any of the spellings that have been saved."""
        given = {**(settings.get("size") or {}), **{name: value for name, value in settings.items() if value}}
        return type(self)(
            given.get("min_pixels") or given.get("shortest_edge") or self.least,
            given.get("max_pixels") or given.get("longest_edge") or self.most,
        )

    def _with(self, least: float | None, most: float | None) -> Self:
        """A limit that is given alone pushes the other out of its way."""
        if least and most and least > most:
            raise RequestError(
                f"min_pixels or size.shortest_edge ({least:.0f}) exceeds "
                f"max_pixels or size.longest_edge ({most:.0f}).",
                "mm_processor_kwargs",
            )
        return type(self)(least or min(self.least, most or math.inf), most or max(self.most, least or 0))


def fitted(width: int, height: int, step: int, limits: Limits, frames: int = 1) -> tuple[int, int]:
    """Width and height in multiples of `step`, at which `frames` pictures together keep to the limits."""
    if max(width, height) > _LONGEST_RATIO * min(width, height):
        raise MediaError(
            f"{width}x{height} is too narrow a strip: this model takes no picture with one side over "
            f"{_LONGEST_RATIO} times the other. Cut it up or pad it"
        )
    across, down = round(width / step), round(height / step)
    if frames * across * down * step**2 > limits.most:
        excess = math.sqrt(frames * height * width / limits.most)
        across, down = (max(1, math.floor(side / excess / step)) for side in (width, height))
    elif frames * across * down * step**2 < limits.least:
        shortfall = math.sqrt(limits.least / (frames * height * width))
        across, down = (math.ceil(side * shortfall / step) for side in (width, height))
    return across * step, down * step


def _limit(options: Options, name: str, prefix: str = "") -> float | None:
    value = options.get(name)
    return None if value is None else checks.number(prefix + name, value, 1, _LARGEST_LIMIT)
