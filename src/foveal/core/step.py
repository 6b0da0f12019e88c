"""All that crosses between the scheduler, which owns the numbers, and a worker, which owns the bytes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.core.lora import Adapter
from foveal.core.outputs import MediaReport
from foveal.core.units import Positions, Unit
from foveal.options.sampling import SamplingParams

PAGE_TOKENS = 16
FORBIDDEN = "the options forbid every token; relax bad_words, no_repeat_ngram_size or min_tokens"


def slots_of(pages: Sequence[int], start: int, end: int) -> list[int]:
    """The places in the cache of a sequence's tokens from `start` to `end`."""
    return [pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS for index in range(start, end)]


class UnitRows(NamedTuple):
    """`length` rows of a unit, from `offset`, replace the embeddings of a chunk's tokens from `at`."""

    digest: bytes
    offset: int
    length: int
    at: int


class StateSlots(NamedTuple):
    """Where a chunk reads its sequence's recurrent state, and where it writes new ones.

    It never writes the slot that it reads, so a step can be repeated or dropped.
    """

    source: int  # -1 at the start of a sequence
    saves: Sequence[tuple[int, int]]  # ascending: the state after that many tokens, and its slot


@dataclass(frozen=True)
class Sampling:
    """How a sequence chooses its tokens."""

    params: SamplingParams
    seed: int
    stop_token_ids: frozenset[int] = frozenset()  # banned until `min_tokens` are out
    keeps_states: bool = False  # each sample brings the hidden state that it was drawn from


class TokenCounts(NamedTuple):
    """What penalties need of a sequence. The vocabulary bounds its size, and it never changes."""

    ids: NDArray[np.int64]  # each token of the prompt and the answer, once
    in_answer: NDArray[np.int64]

    @classmethod
    def of_prompt(cls, token_ids: Sequence[int]) -> "TokenCounts":
        ids = np.unique(np.array(token_ids, np.int64))
        return cls(ids, np.zeros_like(ids))

    def after(self, token_ids: Iterable[int]) -> "TokenCounts":
        ids, in_answer = self
        for token_id in token_ids:
            if (is_it := ids == token_id).any():
                in_answer = in_answer + is_it
            else:
                ids, in_answer = np.append(ids, token_id), np.append(in_answer, 1)
        return TokenCounts(ids, in_answer)


class SamplingMetadata(NamedTuple):
    """Asks for a sequence's next token."""

    sampling: Sampling
    counts: TokenCounts | None  # None without a penalty
    prompt_length: int
    generated: int  # the tokens of the answer before this one
    allowed: bytes | None = None  # from a grammar or a ban: a bit for each token, the lowest first
    is_ahead: bool = False  # the last token is still being drawn, and the worker puts it in the chunk


class Draft(NamedTuple):
    """A token that is computed in the hope that it will be chosen."""

    token_id: int
    allowed: bytes | None = None  # from a grammar or a ban, for the token after it


class Pool(NamedTuple):
    kind: str  # "ALL" for every row, or a pooling type
    normalize: bool
    dimensions: int


class HeadCall(NamedTuple):
    name: str
    token_ids: Sequence[int] = ()
    media: Sequence[MediaReport] = ()


class PromptLogprobs(NamedTuple):
    likeliest: int
    token_ids: Sequence[int]


class Verdict(NamedTuple):
    """The probability of one token against one other, after the prompt."""

    yes: int
    no: int


Readout: TypeAlias = Pool | HeadCall | PromptLogprobs | Verdict
"""Something to compute from all the hidden states of a prompt."""


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence_id: int
    start: int
    token_ids: Sequence[int]
    positions: Positions
    pages: Sequence[int]
    unit_rows: Sequence[UnitRows]
    metadata: SamplingMetadata | None  # set when the chunk reaches the sequence's end
    readouts: Sequence[Readout] = ()  # given when it first reaches the prompt's end
    adapter: Adapter | None = None
    epoch: int = 0  # how often the sequence had been pre-empted, so that a stale chunk can be told
    drafts: Sequence[Draft] = ()  # the last of `token_ids`; `metadata` is for the row before them
    states: StateSlots | None = None  # for a model with recurrent layers

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def to_sample(self) -> Iterator["Chunk"]:
        """For each row that is sampled, the chunk that ends with it, as if the drafts so far were right."""
        if (metadata := self.metadata) is None:
            return
        first = len(self.token_ids) - len(self.drafts)
        yield replace(self, token_ids=self.token_ids[:first], drafts=()) if self.drafts else self
        for length, (token_id, allowed) in enumerate(self.drafts, first + 1):
            counts = metadata.counts and metadata.counts.after([token_id])
            metadata = metadata._replace(counts=counts, generated=metadata.generated + 1, allowed=allowed)
            yield replace(self, token_ids=self.token_ids[:length], metadata=metadata, drafts=())

    def kept(self, samples: Iterable["Sample"]) -> list["Sample"]:
        """Of its rows' samples, those up to the first that is not its draft. No later one is asked for."""
        assert self.metadata
        kept = []
        for sample, draft in zip(samples, [*self.drafts, None], strict=False):
            kept.append(sample)
            if (
                not draft
                or sample.token_id != draft.token_id
                or sample.token_id in self.metadata.sampling.stop_token_ids
            ):
                break
        return kept


@dataclass(slots=True)
class Step:
    """Owns its data: nothing that the scheduler does later changes it."""

    evict: list[bytes] = field(default_factory=list)  # encoded units to forget, before anything else
    encode: list[Unit] = field(default_factory=list)  # for later steps' chunks
    chunks: list[Chunk] = field(default_factory=list)
    encode_seconds: float | None = None  # after which encoding is left for the next step


class RankedToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest


class Sample(NamedTuple):
    token_id: int
    logprobs: Sequence[RankedToken] = ()  # where asked for: the chosen token first, then the likeliest
    state: Any = None  # where asked for: a tensor [width]


@dataclass(slots=True)
class StepResult:
    samples: dict[int, list[Sample]] = field(default_factory=dict)  # by sequence; one, and one a right draft
    failed_sequences: dict[int, str] = field(default_factory=dict)  # with the cause
    readouts: dict[int, Sequence[Any]] = field(default_factory=dict)  # by sequence
    unfinished_units: set[bytes] = field(default_factory=set)
    failed_units: dict[bytes, str] = field(default_factory=dict)
    encode_seconds: float = 0.0


class Executor(Protocol):
    """Runs steps in the order in which they are submitted, in this process or in others."""

    depth: int  # the steps in flight that keep it busy
    runs_ahead: bool  # whether a sequence's next chunk may be submitted while its token is being drawn

    def submit(self, step: Step) -> Future[StepResult]: ...

    def encode(self, unit: Unit) -> Any:
        """Gives a tensor [rows, planes, width], outside any step and any cache."""

    def health_error(self) -> str | None:
        """Why it can run no more steps, if so. Any thread may ask."""

    def close(self) -> None: ...
