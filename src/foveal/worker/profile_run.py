"""Runs the largest work that a step can bring, to see how much of a GPU's memory is left for the caches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from foveal.core.step import PAGE_TOKENS, StateSlots
from foveal.core.units import Unit
from foveal.errors import ConfigError
from foveal.media.image import ArrayImage
from foveal.media.limits import MediaLimits
from foveal.media.pixels import WHITE
from foveal.models.family import Model
from foveal.ops.backend import Backend, Batch
from foveal.ops.cuda.vision_graphs import MOST_PATCHES
from foveal.options.engine import EngineConfig
from foveal.prompt.items import MediaOptions
from foveal.prompt.processor import MediaPlan, Processor

_SMALLEST_SIDE = 256
_SAMPLING_COPIES = 12  # of a step's logits in float32: penalties, a sort and its indices, 64-bit sums
_DECODER_GRAPH_BYTES = 1 << 28  # they are captured later, as they need the caches


def working_bytes(model: Model, backend: Backend, processor: Processor, config: EngineConfig) -> int:
    """What steps will need beyond the memory that this process holds when it returns."""
    device = backend.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    try:
        profile_run(model, backend, processor, config)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{device} has too little memory for the largest step. Lower max_num_batched_tokens, "
            f"max_num_seqs or max_model_len{processor.size_hint and f', or {processor.size_hint}'}."
        ) from error
    torch.cuda.empty_cache()
    passing = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return passing + (_DECODER_GRAPH_BYTES if backend.captures else 0)


@torch.no_grad()
def profile_run(model: Model, backend: Backend, processor: Processor, config: EngineConfig) -> None:
    decoder, sizes = model.decoder, model.decoder.config
    if model.encode and "image" in processor.markers:
        for units in _largest_jobs(processor, config, config.max_model_len or sizes.max_positions):
            model.encode(units)

    rows = config.max_num_batched_tokens
    pages = range(-(-rows // PAGE_TOKENS))
    axes = 1 + max(int(table.axes.max()) for table in decoder.rotary_tables)
    batch = Batch.of(decoder.rotations(torch.zeros(axes, rows).long()), [0], [rows], [pages])
    x = torch.zeros(rows, sizes.width, dtype=backend.dtype, device=backend.device)
    inputs = (
        decoder.layer_inputs(torch.zeros(rows).long(), torch.arange(0), x) if decoder.layer_inputs else ()
    )
    batch = replace(batch, states=[StateSlots(-1, ())], layer_inputs=inputs)
    x = decoder.forward(x, batch, decoder.new_caches(len(pages), 1))
    if decoder.shard.samples and not decoder.missing_head:
        decoder.logits(x[: config.max_num_seqs]).float().repeat(_SAMPLING_COPIES, 1)


def _largest_jobs(processor: Processor, config: EngineConfig, context: int) -> Iterator[Sequence[Unit]]:
    """As many units as fill the largest graph, and then the largest unit, if no graph holds it."""
    plans = list(_growing_plans(processor, config, context))
    fitting = [plan for plan in plans if _cost(plan) <= MOST_PATCHES]
    if fitting:
        yield [_largest_unit(fitting[-1])] * (MOST_PATCHES // _cost(fitting[-1]))
    if len(fitting) < len(plans):
        yield [_largest_unit(plans[-1])]


def _growing_plans(processor: Processor, config: EngineConfig, context: int) -> Iterator[MediaPlan]:
    """Of blank squares, for as long as a larger one gives a costlier unit that a prompt could hold."""
    given = MediaOptions.checked(processor, config.mm_processor_kwargs, config.media_io_kwargs)
    limits = MediaLimits(**config.media_limits or {})  # type: ignore[arg-type]
    side, cost = min(_SMALLEST_SIDE, int(limits.max_pixels**0.5)), 0
    while side**2 <= limits.max_pixels:
        blank = ArrayImage(np.broadcast_to(np.uint8(0), (side, side, 3)), limits, WHITE)
        plan = processor.plan_image(blank, given.for_item("image", 0, 1), 0)
        if _cost(plan) > cost:
            yield plan
        if max(slot.rows for slot in plan.units) >= context:
            return
        side, cost = 2 * side, max(cost, _cost(plan))


def _cost(plan: MediaPlan) -> int:
    return max(slot.cost for slot in plan.units)


def _largest_unit(plan: MediaPlan) -> Unit:
    pixels, slot = next(
        pair for pair in zip(plan.cut(), plan.units, strict=True) if pair[1].cost == _cost(plan)
    )
    return Unit.of(pixels, slot.rows, slot.cost)
