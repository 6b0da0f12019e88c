"""The media options that an operator sets are also the most that a request may ask for."""

import operator
from collections.abc import Mapping, Set

from foveal.errors import RequestError, naming
from foveal.media.image import Image
from foveal.prompt.frames import FrameChoice
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import Layout, PlannedItem
from foveal.prompt.processor import MediaPlan, Options, Processor

_COSTLY_FOR_VIDEO = frozenset({"fps", "num_frames"})


def check_media_limits(layout: Layout, servers: MediaOptions, processor: Processor) -> None:
    """Looks at each item's resolved options, since a content part can carry some too."""
    costly = processor.costly_options | _COSTLY_FOR_VIDEO
    for entry in layout.items:
        item, options = entry.item, entry.item.options
        ceilings = {**servers.io.get(item.modality, {}), **servers.processor}
        with naming(item.modality, item.ordinal):
            for name in sorted(costly):
                if name in options and _exceeds(options[name], ceilings.get(name)):
                    raise RequestError(
                        f"this server allows {name} up to {ceilings[name]!r}, not {options[name]!r:.80}.",
                        name,
                    )
            _check_outcome(entry, ceilings, processor)


def _check_outcome(entry: PlannedItem, ceilings: Options, processor: Processor) -> None:
    """An option can also get around another's ceiling, as `do_resize` would around `max_pixels`."""
    item, clip = entry.item, entry.clip

    def under_ceilings(names: Set[str]) -> Options | None:
        own = {name: value for name, value in ceilings.items() if name in names}
        rest = {name: value for name, value in item.options.items() if name not in names}
        return {**rest, **own} if own and {**rest, **own} != item.options else None

    if options := under_ceilings(processor.options):
        if isinstance(item.media, Image):
            most = processor.plan_image(item.media, options, item.ordinal)
        else:
            assert clip
            most = processor.plan_video(clip, options)
        if any(map(operator.gt, _patches_and_tokens(entry.plan), _patches_and_tokens(most))):
            raise RequestError("this server allows no resolution above its own.", "mm_processor_kwargs")
    is_bounded = clip and (clip.video.is_encoded or "num_frames" in ceilings)  # else they came chosen
    if clip and is_bounded and (options := under_ceilings({"fps", "num_frames", "do_sample_frames"})):
        count = len(FrameChoice(clip.video, options, processor).clip().indices)
        if len(clip.indices) > count:
            raise RequestError(f"this server allows {count} frames of it.", "mm_processor_kwargs")


def _patches_and_tokens(plan: MediaPlan) -> tuple[int, int]:
    return sum(slot.cost for slot in plan.slots), sum(slot.rows for slot in plan.slots)


def _exceeds(asked: object, ceiling: object) -> bool:
    if isinstance(ceiling, Mapping):
        return not isinstance(asked, Mapping) or any(_exceeds(asked.get(k), v) for k, v in ceiling.items())
    if not isinstance(ceiling, int | float) or ceiling < 0:
        return False
    return not isinstance(asked, int | float) or not 0 <= asked <= ceiling  # -1 means no limit
