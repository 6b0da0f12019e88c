"""What a request returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from foveal.core.units import Modality

if TYPE_CHECKING:
    from torch import Tensor

FinishReason: TypeAlias = Literal["stop", "length", "abort", "repetition"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a request's `n` answers, as far as it has come."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself, and the likeliest
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the caller's stop string or stop token; None for the model's own

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class MediaReport:
    """What the model saw of one image or video."""

    modality: Modality
    source_size: tuple[int, int]  # width and height, upright
    size: tuple[int, int]  # after resizing; of all tiles together where it is tiled
    spans: tuple[tuple[int, int], ...]  # for each unit, the [start, end) of its tokens in the prompt
    boxes: tuple[tuple[float, float, float, float], ...]  # for each unit, left, top, right, bottom in 0..1
    grids: tuple[tuple[int, int], ...]  # for each unit, its tokens as rows by columns
    cached: tuple[bool, ...]  # for each unit: false if it was encoded for this request
    frame_times: tuple[float, ...]  # of a video, in seconds
    unit_times: tuple[float, ...]  # of a video: for each unit, the mean time of its frames
    notes: tuple[str, ...]
    dropped: bool  # left out by `drop_oldest_media`
    duration: float | None = None  # of the whole video, in seconds
    doubts: tuple[str, ...] = ()  # the notes which mean that an item may lack what its file holds

    @property
    def num_encoded_units(self) -> int:
        return self.cached.count(False)

    @property
    def num_cached_units(self) -> int:
        return self.cached.count(True)


@dataclass
class RequestMetrics:
    """Times are seconds since the epoch."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    num_accepted_prediction_tokens: int = 0  # of the drafts that came from `prediction`
    num_rejected_prediction_tokens: int = 0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # before media is expanded; None if the prompt came as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    media: list[MediaReport]


@dataclass
class WatchOutput:
    """The answer about one window. Times are seconds from the source's first frame."""

    start: float
    end: float
    text: str  # without the model's thoughts
    frame_times: tuple[float, ...]
    num_encoded_units: int
    num_skipped: int  # windows since the last answer for which the model had no time
    num_unchanged: int  # and those in which nothing changed
    gap: float  # seconds since the last answer in which the source gave no frames
    is_cut: bool  # by `max_tokens` or the context's end
    request_output: RequestOutput


@dataclass
class PoolingOutput:
    data: "Tensor"  # float32 on the CPU, or whatever a head gives


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float  # from 0 to 1


@dataclass
class _PooledRequest:
    request_id: str
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool
    metrics: RequestMetrics
    media: list[MediaReport]


@dataclass
class PoolingRequestOutput(_PooledRequest):
    outputs: PoolingOutput


@dataclass
class EmbeddingRequestOutput(_PooledRequest):
    outputs: EmbeddingOutput


@dataclass
class ScoringRequestOutput(_PooledRequest):
    outputs: ScoringOutput
