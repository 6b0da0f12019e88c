"""The `mm_processor_kwargs` that are handed on to transformers' image processors.

What an option costs is unknown until it has run, so a number may be lowered and never raised.
"""

from typing import Any

from foveal.options import checks
from foveal.prompt.processor import Options

_SPLITTING = ("crop_to_patches", "do_image_splitting", "do_pan_and_scan")
FOR_THE_MODEL = ("fine_route",)  # switches that the model must be given too
_COUNTS = (
    "max_patches",
    "max_tiles",
    "max_num_tiles",
    "max_slice_nums",
    "max_image_tokens",
    "max_soft_tokens",
)
_AREAS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # with their names in `size`


class ImageOptions:
    def __init__(self, processor: Any) -> None:
        image_processor = processor.image_processor
        known, settings = image_processor.valid_kwargs.__annotations__, image_processor.to_dict()
        self._size = {name: value for name, value in dict(settings.get("size") or {}).items() if value}
        self._counts = {name: settings[name] for name in _COUNTS if name in known and settings.get(name)}
        switches = [name for name in _SPLITTING if name in known]
        switches += [name for name in FOR_THE_MODEL if hasattr(processor, name)]
        # A tower that takes one size only has it as a height and a width, or as a crop.
        is_sized = "longest_edge" in self._size
        areas = [*_AREAS] if is_sized and _AREAS.keys() <= known.keys() else []
        self.names = frozenset([*self._counts, *switches, *areas, *(["size"] if is_sized else [])])
        self.low_detail = dict.fromkeys(switches, False)
        self.hint = " or ".join([*self._counts, *(areas[1:] or self.names & {"size"})]) or "nothing"

    def checked(self, options: Options) -> dict[str, Any]:
        given = {name: options[name] for name in self.names & options.keys()}
        size = dict(checks.mapping("size", given.pop("size", None), self._size))
        largest = max(self._size.values(), default=0)
        size = {name: checks.integer(f"size.{name}", value, 1, largest) for name, value in size.items()}
        for name in _AREAS.keys() & given.keys():
            size[_AREAS[name]] = checks.integer(name, given.pop(name), 1, largest)
        for name, value in given.items():
            if name in self._counts:
                given[name] = checks.integer(name, value, 1, self._counts[name])
            else:
                given[name] = checks.boolean(name, value)
        if size:
            size = {**self._size, **size}
            given["size"] = {name: min(value, size["longest_edge"]) for name, value in size.items()}
        return given
