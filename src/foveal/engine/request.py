"""A request's three forms: the `Job` that a caller asks for, the engine's `Request`, and its `Delta`s."""

import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from foveal.core.lora import Adapter, LoRARequest
from foveal.core.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    MediaReport,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from foveal.core.step import HeadCall, Pool, Verdict
from foveal.engine.detokenizer import Detokenizer
from foveal.errors import FovealError, Place
from foveal.options.pooling import PoolingParams
from foveal.options.sampling import SamplingParams
from foveal.parsers.thoughts import Phase, Thoughts
from foveal.prompt.inputs import Inputs, PromptOptions
from foveal.prompt.planner import Planned, Prepared
from foveal.scheduler.sequence import Sequence
from foveal.speculative.sources import Reference
from foveal.structured_outputs.constraint import Constraint


@dataclass(frozen=True)
class Job:
    """One prompt and what is wanted of it, not yet checked. With neither params, it is only counted."""

    prompt: object  # a `Chat`, `Parts`, or a raw prompt
    params: SamplingParams | None = None
    options: PromptOptions = field(default_factory=PromptOptions)
    lora: LoRARequest | Adapter | None = None
    place: Place | None = None  # among the prompts of its call, for errors
    pooling: PoolingParams | None = None  # asks for its hidden states, or for what a task makes of them
    task: str | None = None
    answers: bool = True  # if not, `params` ask only for the prompt's logprobs
    check_length: Callable[[int], object] | None = None  # may refuse it, given its tokens' number
    priority: int = 0  # lower is sooner


@dataclass
class Delta(RequestOutput):
    """What is new of a request. The first has every answer, and later ones those that moved."""

    tensors: list[Any]  # at the end: what was read from the prompt's states, then any states of the answer

    def add(self, later: "Delta") -> "Delta":
        """Takes a later one in, at a cost that does not grow with the answer so far."""
        answers = {answer.index: answer for answer in self.outputs}
        for new in later.outputs:
            if (answer := answers.setdefault(new.index, new)) is not new:
                answer.text += new.text
                answer.token_ids += new.token_ids
                if answer.logprobs is not None:
                    answer.logprobs += new.logprobs or ()
                answer.cumulative_logprob = new.cumulative_logprob
                answer.finish_reason, answer.stop_reason = new.finish_reason, new.stop_reason
        vars(self).update(vars(later), outputs=list(answers.values()))
        return self

    def output(self) -> RequestOutput:
        """A copy for a caller, which `add` does not change."""
        own = {each.name: getattr(self, each.name) for each in fields(RequestOutput)}
        own["outputs"] = [
            replace(a, token_ids=a.token_ids[:], logprobs=copy(a.logprobs)) for a in self.outputs
        ]
        return RequestOutput(**own)

    def pooling_output(self) -> PoolingRequestOutput:
        return PoolingRequestOutput(*self._about_prompt(), PoolingOutput(self.tensors[0]))

    def embedding_output(self) -> EmbeddingRequestOutput:
        return EmbeddingRequestOutput(*self._about_prompt(), EmbeddingOutput(self.tensors[0].tolist()))

    def scoring_output(self) -> ScoringRequestOutput:
        return ScoringRequestOutput(*self._about_prompt(), ScoringOutput(float(self.tensors[0])))

    def _about_prompt(self) -> tuple[str, list[int], int, bool, RequestMetrics, list[MediaReport]]:
        return self.request_id, self.prompt_token_ids, self.num_cached_tokens, True, self.metrics, self.media


class Request:
    """Each stage of the engine fills in more of it: `read`, `plan`, `preprocess` and `add`."""

    planned: Planned
    prepared: Prepared

    def __init__(
        self,
        job: Job,
        call: object,
        index: int,
        inputs: Inputs,
        params: SamplingParams,
        readout: Pool | HeadCall | Verdict | None,
    ) -> None:
        self.id = ""
        self.job, self.index = job, index  # among the jobs of its call
        self.call = call  # whose prompts together get one fair share of the engine
        self.added_at_step = 0
        self.is_streamed = False  # someone sees its tokens as they come
        self.inputs, self.params, self.readout = inputs, params, readout
        self.metrics = RequestMetrics(time.time())
        self.adapter: Adapter | None = None
        self.constraint: Constraint | None = None
        self.thinking: tuple[Thoughts, Phase] | None = None  # if its stop strings must spare thoughts
        self.reference: Reference | None = None  # to draft from
        self.sequences: list[Sequence] = []  # one for each answer
        self.detokenizers: list[Detokenizer] = []
        self.error: FovealError | None = None
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.tensors: list[Any] = []
        self._media: list[MediaReport] | None = None

    @property
    def finished(self) -> bool:
        return all(detokenizer.finish_reason for detokenizer in self.detokenizers)

    @property
    def has_tokens(self) -> bool:
        return self.metrics.first_token_time is not None

    @property
    def has_reported(self) -> bool:
        return self._media is not None

    @property
    def has_news(self) -> bool:
        # The first answer brings the prompt's logprobs, and another may have begun before it.
        is_early = self.params.prompt_logprobs is not None and self.prompt_logprobs is None
        return (self.finished or not is_early) and any(each.has_news for each in self.detokenizers)

    @property
    def units_read(self) -> tuple[int, int]:
        """How many of the prompt's units the model has passed, and how many there are."""
        spans = self.prepared.prompt.spans
        computed = self.sequences[0].computed
        return len(spans) if self.has_tokens else sum(span.end <= computed for span in spans), len(spans)

    def located(self, error: FovealError) -> FovealError:
        """Names this prompt in an error of its own."""
        error.path = (self.job.place, *error.path) if self.job.place else error.path
        return error

    def note_progress(self, *, has_token: bool) -> None:
        if has_token:
            self.metrics.last_token_time = time.time()
            self.metrics.first_token_time = self.metrics.first_token_time or self.metrics.last_token_time
        if self.finished:
            self.metrics.finished_time = time.time()

    def take(self) -> Delta:
        """What is new since the last call."""
        return Delta(
            request_id=self.id,
            prompt=self.prepared.text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs,
            outputs=[each.take() for each in self.detokenizers if each.has_news or not self.has_reported],
            finished=self.finished,
            metrics=replace(self.metrics, num_preemptions=sum(each.preemptions for each in self.sequences)),
            num_cached_tokens=self.sequences[0].cached_tokens or 0,
            media=list(self._media_reports()),
            tensors=self.tensors if self.finished else [],
        )

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        """One list for all deltas: a copy for each token would cost more than the rest of them."""
        return list(self.prepared.prompt.token_ids)

    def _media_reports(self) -> list[MediaReport]:
        if self._media is None or self.finished:
            encoded = {span.start for sequence in self.sequences for span in sequence.encoded}
            self._media = [
                replace(report, cached=tuple(encoded.isdisjoint(range(*span)) for span in report.spans))
                for report in self.prepared.media
            ]
        return self._media
