"""The media options that an operator sets are also the most that a request may ask for."""

from collections.abc import Mapping

from foveal.errors import RequestError
from foveal.prompt.items import MediaOptions
from foveal.prompt.planner import Planned

_COSTLY = ("size", "do_image_splitting", "min_pixels", "max_pixels", "max_slice_nums", "fps", "num_frames")


def check_ceilings(planned: Planned, servers: MediaOptions) -> None:
    """Looks at each item's resolved options, since a content part can carry some too."""
    for entry in planned.layout.items:
        item = entry.item
        ceilings = {**servers.io.get(item.modality, {}), **servers.processor}
        for name in _COSTLY:
            if _exceeds(item.options.get(name), ceilings.get(name)):
                raise RequestError(
                    f"{item.name}: this server allows {name} up to {ceilings[name]!r}, "
                    f"not {item.options[name]!r:.80}.",
                    name,
                )


def _exceeds(asked: object, ceiling: object) -> bool:
    if isinstance(ceiling, Mapping):
        return not isinstance(asked, Mapping) or any(_exceeds(asked.get(k), v) for k, v in ceiling.items())
    if not isinstance(ceiling, int | float) or ceiling < 0:
        return False
    return not isinstance(asked, int | float) or not 0 <= asked <= ceiling  # -1 means no limit
