"""What the engine and its ranks say to each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from foveal.core.lora import Adapter
from foveal.core.step import Step, StepResult
from foveal.errors import ConfigError
from foveal.worker.memory import ModelFacts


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


def convert_heads(heads: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Pickles or unpickles users' heads one by one, so that an error can name the head."""
    converted = {}
    for name, head in heads.items():
        try:
            converted[name] = convert(head)
        except Exception as error:  # a head's own code runs in both directions
            raise ConfigError(
                f"heads[{name!r}] cannot be imported by the ranks ({error}). Define it at the top level of "
                'a module other than the running script, or give it as "module:name".'
            ) from error
    return converted
