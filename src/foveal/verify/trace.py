"""Runs the cases through foveal's engine as any request runs, and keeps what each stage gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from foveal.core.units import Pixels, Prompt, Unit
from foveal.engine.engine import Engine
from foveal.engine.request import Job, Request
from foveal.errors import Place, at
from foveal.layers.weights import Weights
from foveal.loader.checkpoint import Checkpoint
from foveal.media.image import Image
from foveal.models.family import Family, Model
from foveal.options.engine import EngineConfig
from foveal.options.sampling import SamplingParams
from foveal.options.speculative import SpeculativeConfig
from foveal.prompt.inputs import Chat
from foveal.prompt.layout import PlannedItem
from foveal.prompt.processor import Clip
from foveal.verify.cases import Case

_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class Decoded:
    """An item before resizing. Both sides get these pixels, as the two read files and pick frames unalike."""

    frames: Sequence[Pixels]
    size: tuple[int, int]  # that foveal resized them to
    clip: Clip | None = None


@dataclass(frozen=True)
class Trace:
    case: Case
    source: Decoded | None
    prompt: Prompt
    features: Sequence[Tensor]  # for each unit, [rows, planes * width]
    answer: Sequence[int]
    logits: Tensor  # [len(answer), vocabulary]


class _Taps:
    """Copies what a family's model hands to the engine."""

    def __init__(self) -> None:
        self.features: dict[bytes, Tensor] = {}  # by the unit's digest
        self.logits: list[Tensor] = []

    def load(self, family: Family, checkpoint: Checkpoint, weights: Weights) -> Model:
        model = family.model(checkpoint, weights)
        model.decoder.logits = partial(self._logits, model.decoder.logits)  # type: ignore[method-assign]
        return replace(model, encode=partial(self._encode, model) if model.encode else None)

    def _logits(self, compute: Callable[[Tensor], Tensor], hidden: Tensor, best: int | None = None) -> Tensor:
        """It computes every logit, however few the sampler needs."""
        self.logits.append(_kept(logits := compute(hidden)))
        return logits

    def _encode(self, model: Model, units: Sequence[Unit]) -> Tensor:
        assert model.encode
        rows = model.encode(units)
        for unit, own in zip(units, torch.split(rows, [unit.rows for unit in units]), strict=True):
            self.features[unit.digest] = _kept(own)
        return rows


def trace_cases(config: EngineConfig, family: Family, cases: Sequence[Case], *, chat: bool) -> list[Trace]:
    """The traces hold nothing of the engine."""
    taps = _Taps()
    engine = Engine(
        replace(config, speculative_config=SpeculativeConfig(num_speculative_tokens=0)),
        family=replace(family, model=partial(taps.load, family)),
    )
    # transformers reads the answer as a part of the prompt, where it would take a pad for more media.
    controls = filter(engine.info.tokenizer.is_control, range(engine.info.vocab_size))
    params = SamplingParams(
        temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True, logit_bias=dict.fromkeys(controls, -100)
    )
    prompts = [Chat([{"role": "user", "content": c.content}]) if chat or c.media else c.text for c in cases]
    requests = engine.read_and_plan(
        [Job(p, params, place=Place(c.name)) for p, c in zip(prompts, cases, strict=True)]
    )
    return [_trace(engine, taps, case, request) for case, request in zip(cases, requests, strict=True)]


def _trace(engine: Engine, taps: _Taps, case: Case, request: Request) -> Trace:
    with at(request.job.place):
        source = _decoded(request.planned.layout.items[0]) if case.media else None
        engine.preprocess(request)
    taps.logits.clear()
    engine.add(request)
    while not request.finished:
        engine.step()
    if request.error:
        raise request.error
    prompt, answer = request.prepared.prompt, request.take().outputs[0].token_ids
    features = [taps.features[unit.digest] for unit in prompt.units]
    return Trace(case, source, prompt, features, answer, torch.cat(taps.logits))


def _decoded(entry: PlannedItem) -> Decoded:
    if isinstance(entry.item.media, Image):
        return Decoded([entry.item.media.decode()], entry.plan.size)
    assert entry.clip
    return Decoded(list(entry.clip.decode()), entry.plan.size, entry.clip)


def _kept(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float32, copy=True)
