"""All that crosses between the scheduler, which owns the numbers, and a worker, which owns the bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.sampling_params import SamplingParams
from foveal.units import Positions, Unit

PAGE_TOKENS = 16


class UnitRows(NamedTuple):
    """`length` rows of a unit, from `offset`, replace the embeddings of a chunk's tokens from `at`."""

    digest: bytes
    offset: int
    length: int
    at: int


@dataclass(frozen=True)
class Sampling:
    """How a sequence chooses its tokens."""

    params: SamplingParams
    seed: int
    stop_token_ids: frozenset[int] = frozenset()  # banned until `min_tokens` are out


class Draw(NamedTuple):
    """Asks for the token after `token_ids`, of which the first `prompt_length` are the prompt."""

    sampling: Sampling
    token_ids: Sequence[int]
    prompt_length: int
    allowed: bytes | None = None  # from a grammar: a bit for each token, the lowest first


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence_id: int
    start: int
    token_ids: Sequence[int]
    positions: Positions
    pages: Sequence[int]
    unit_rows: Sequence[UnitRows]
    draw: Draw | None  # set when the chunk reaches the sequence's end


@dataclass(slots=True)
class Step:
    evict: list[bytes] = field(default_factory=list)  # encoded units to forget, before anything else
    encode: list[Unit] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class RankedToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest


class Sample(NamedTuple):
    token_id: int
    logprobs: Sequence[RankedToken] = ()  # where asked for: the chosen token first, then the likeliest


@dataclass(slots=True)
class StepResult:
    samples: dict[int, Sample] = field(default_factory=dict)  # by sequence
    failed_sequences: dict[int, str] = field(default_factory=dict)  # with the cause
    failed_units: dict[bytes, str] = field(default_factory=dict)
    encode_seconds: float = 0.0
