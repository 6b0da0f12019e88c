"""Runs the cases through foveal's engine as any request runs, and keeps what each stage gave."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from foveal.checkpoint import Checkpoint
from foveal.config import EngineConfig
from foveal.engine.engine import Engine, assemble
from foveal.errors import naming
from foveal.layers.decoder import Decoder
from foveal.layers.weights import Weights
from foveal.media.image import Image
from foveal.models.family import Family, Model
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import PlannedItem, Room
from foveal.prompt.planner import Planned
from foveal.prompt.processor import Clip
from foveal.sampling_params import SamplingParams
from foveal.units import Pixels, Prompt, Unit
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
    features: Sequence[Tensor]  # for each span, [rows, planes * width]
    answer: Sequence[int]
    logits: Tensor  # [len(answer), vocabulary]


class _Taps:
    """Copies what a family's model hands to the engine."""

    def __init__(self) -> None:
        self.features: dict[bytes, Tensor] = {}  # by the unit's digest
        self.logits: list[Tensor] = []

    def load(self, family: Family, checkpoint: Checkpoint, weights: Weights) -> Model:
        model = family.model(checkpoint, weights)
        encode = partial(self._encode, model) if model.encode else None
        return replace(model, decoder=_TappedDecoder(model.decoder, self.logits), encode=encode)

    def _encode(self, model: Model, units: Sequence[Unit]) -> Tensor:
        assert model.encode
        rows = model.encode(units)
        for unit, own in zip(units, torch.split(rows, [unit.rows for unit in units]), strict=True):
            self.features[unit.digest] = _kept(own)
        return rows


class _TappedDecoder(Decoder):
    def __init__(self, decoder: Decoder, logits: list[Tensor]) -> None:
        vars(self).update(vars(decoder))
        self._logits = logits

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        self._logits.append(_kept(logits))
        return logits


def trace_cases(config: EngineConfig, family: Family, cases: Sequence[Case], *, chat: bool) -> list[Trace]:
    """The traces hold nothing of the engine."""
    taps = _Taps()
    engine = assemble(config, any_local_file=True, family=replace(family, model=partial(taps.load, family)))
    plans = []
    for case in cases:  # a bad file is refused before any work is done
        with naming(case.name):
            plans.append(_plan(engine, case, chat))
    return [_trace(engine, taps, case, planned) for case, planned in zip(cases, plans, strict=True)]


def _plan(engine: Engine, case: Case, chat: bool) -> Planned:
    media, room = MediaOptions(), Room(_ANSWER_TOKENS)
    if chat or case.media:
        return engine.planner.plan_chat(
            [{"role": "user", "content": case.content}], ChatOptions(), media, room
        )
    return engine.planner.plan_prompt(case.text, media, room)


def _trace(engine: Engine, taps: _Taps, case: Case, planned: Planned) -> Trace:
    with naming(case.name):
        source = _decoded(planned.layout.items[0]) if case.media else None
        prepared = engine.planner.prepare(planned)
    # transformers reads the answer as a part of the prompt, where it would take a pad for more media.
    controls = filter(engine.planner.tokenizer.is_control, range(engine.vocab_size))
    params = SamplingParams(
        temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True, logit_bias=dict.fromkeys(controls, -100)
    )
    taps.logits.clear()
    request = engine.core.add(case.name, prepared, engine.checked(params), time.time())
    while not request.finished:
        engine.core.step()
    if request.error:
        raise request.error
    features = [taps.features[span.unit.digest] for span in prepared.prompt.spans]
    answer = request.output().outputs[0].token_ids
    return Trace(case, source, prepared.prompt, features, answer, torch.cat(taps.logits))


def _decoded(entry: PlannedItem) -> Decoded:
    if isinstance(entry.item.media, Image):
        return Decoded([entry.item.media.decode()], entry.plan.size)
    assert entry.clip
    return Decoded(list(entry.clip.decode()), entry.plan.size, entry.clip)


def _kept(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float32, copy=True)
