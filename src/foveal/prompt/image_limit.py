"""Keeps an image within `default_max_tokens`, unless the caller has chosen a resolution."""

from dataclasses import replace

from foveal.media.image import DEFAULT_MAX_TOKENS, Image
from foveal.prompt.embeddings import EmbeddedImage
from foveal.prompt.items import Item
from foveal.prompt.processor import MediaPlan, Processor


def within_default_limit(item: Item, plan: MediaPlan, processor: Processor) -> MediaPlan:
    """Only a family with `max_pixels` is concerned. The others keep to a few tiles by themselves."""
    limit, tokens = item.options.get(DEFAULT_MAX_TOKENS), _tokens(plan)
    if (
        limit is None
        or tokens <= limit
        or not isinstance(item.media, Image)
        or isinstance(item.media, EmbeddedImage)
        or "max_pixels" not in processor.options
        or processor.options & item.options.keys()
    ):
        return plan
    pixels = processor.area_weight * plan.size[0] * plan.size[1] * limit // tokens
    smaller = processor.plan_image(item.media, {**item.options, "max_pixels": pixels}, item.ordinal)
    note = (
        f"it is scaled down from {tokens:,} tokens to {_tokens(smaller):,}; "
        "max_pixels in mm_processor_kwargs sets another limit"
    )
    return replace(smaller, notes=(*smaller.notes, note))


def _tokens(plan: MediaPlan) -> int:
    return sum(slot.rows for slot in plan.slots)
