"""Runs one side and then the other, so that only one model is ever in memory."""

import gc
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from foveal.errors import ConfigError
from foveal.loader.checkpoint import Checkpoint
from foveal.loader.entry import open_checkpoint
from foveal.models.registry import family_of, gguf_layouts
from foveal.ops.selection import resolved_device
from foveal.options.engine import EngineConfig
from foveal.verify import stages
from foveal.verify.cases import Case, drawn_cases
from foveal.verify.reference import Reference, pixels_in
from foveal.verify.stages import Finding
from foveal.verify.trace import Trace, trace_cases
from foveal.worker.memory import available_bytes

_HEADINGS = ("case", "stage", "measure", "measured", "bound", "verdict")


def compare(config: EngineConfig, given: Sequence[Case]) -> list[tuple[Case, Finding]]:
    """A text case comes first: if it passes, a later fault lies with the media."""
    checkpoint = open_checkpoint(config, gguf_layouts)
    if checkpoint.is_quantized:
        raise ConfigError(
            f"{checkpoint.name} is quantised or converted. Verify the float checkpoint that it was made from."
        )
    family = family_of(checkpoint, model_impl=config.model_impl)
    processor = family.processor(checkpoint)
    reference = Reference(config, checkpoint, processor)
    _check_memory(checkpoint)
    cases = [Case("text"), *(given or drawn_cases(processor.markers))]
    traces = trace_cases(config, family, cases, chat=reference.has_chat_template)
    gc.collect()  # the engine may be held by cycles
    on_cpu = resolved_device(config.device) == "cpu"
    bounds = stages.FLOAT32 if config.dtype == "float32" else stages.INT16 if on_cpu else stages.HALF
    model = reference.load_model()
    return [(trace.case, found) for trace in traces for found in _findings(reference, model, trace, bounds)]


def table(findings: Sequence[tuple[Case, Finding]]) -> str:
    rows = [_HEADINGS] + [
        (case.name, f.stage, f.measure, _number(f.figure), _number(f.bound), "ok" if f.passed else "MISMATCH")
        for case, f in findings
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    details = [f"{case.name}, {f.stage}: {f.detail}." for case, f in findings if f.detail and not f.passed]
    return "\n".join([*lines, "", *details] if details else lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.1e}"


def _findings(reference: Reference, model: Any, trace: Trace, bounds: stages.Bounds) -> Iterator[Finding]:
    try:
        inputs = reference.inputs(trace)
    except ValueError as error:
        raise ConfigError(
            f"{trace.case.name}: transformers refuses it with these options: {error}"
        ) from error
    yield stages.token_ids(trace.prompt.token_ids, inputs["input_ids"][0].tolist(), reference.spelled)
    if trace.source:
        ours = pixels_in(reference.packed(trace, as_levels=True))
        yield stages.pixels(ours, pixels_in(inputs), at_our_size=reference.takes_our_size(trace.source))
    outputs = reference.outputs(model, trace, inputs)
    if trace.source:
        yield stages.vision_features(trace.features, outputs.features, bounds)
    yield stages.logits(trace.logits, outputs.logits, bounds)


def _check_memory(checkpoint: Checkpoint) -> None:
    """Before foveal's turn, which may take minutes."""
    needed = sum(math.prod(each.shape) for each in checkpoint.tensors().values()) * torch.float32.itemsize
    if needed > (free := available_bytes(torch.device("cpu"))):
        raise ConfigError(
            f"In float32, {checkpoint.name} needs {needed / 1e9:.2f} GB, but {free / 1e9:.2f} GB are free."
        )
