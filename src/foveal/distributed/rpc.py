"""What the engine and its ranks say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from foveal.lora.request import Adapter
from foveal.step import Step, StepResult
from foveal.worker.loading import ModelFacts


class Placement(NamedTuple):
    rank: int
    device: str
    threads: int
    neighbours: Sequence[int]  # the ranks whose memory is this one's, itself among them
    store: str | tuple[str, int]  # where ranks find each other: a file, or a host and a port
    loopback: bool  # whether all ranks are on one machine


class Report(NamedTuple):
    facts: ModelFacts
    notices: Sequence[str]


@dataclass
class AdapterChanges:
    """An adapter crosses once. Steps and units then carry it without its updates."""

    new: Sequence[Adapter] = ()
    dropped: Sequence[bytes] = ()


@dataclass
class Order:
    """One rank's version of a step."""

    step: Step
    adapters: AdapterChanges
    resume: list[bytes] = field(default_factory=list)  # units that it left unfinished, and still has
    rows: dict[bytes, Tensor] = field(default_factory=dict)  # for the first rank, from the others' towers


class Reply(NamedTuple):
    result: StepResult
    rows: Mapping[bytes, Tensor]  # that it encoded for the first rank
