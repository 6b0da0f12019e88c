"""A request inside the engine: one prompt, and a sequence and a completion for each of its answers."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from foveal.engine.detokenizer import Detokenizer
from foveal.errors import FovealError
from foveal.outputs import Logprob, MediaReport, RequestMetrics, RequestOutput
from foveal.prompt.planner import Prepared
from foveal.scheduler.sequence import Sequence


@dataclass(eq=False)
class Request:
    id: str
    prepared: Prepared
    metrics: RequestMetrics
    sequences: list[Sequence] = field(default_factory=list)
    completions: list[Detokenizer] = field(default_factory=list)
    error: FovealError | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    tensors: list[Any] = field(default_factory=list)  # the readout, and then any states of the answer
    _media: list[MediaReport] | None = None

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    @property
    def has_tokens(self) -> bool:
        return self.metrics.first_token_time is not None

    @property
    def units_read(self) -> tuple[int, int]:
        """How many of the prompt's units the model has passed, and how many there are."""
        spans = self.prepared.prompt.spans
        computed = self.sequences[0].computed
        return len(spans) if self.has_tokens else sum(span.end <= computed for span in spans), len(spans)

    def note_progress(self, *, has_token: bool) -> None:
        if has_token:
            self.metrics.last_token_time = time.time()
            self.metrics.first_token_time = self.metrics.first_token_time or self.metrics.last_token_time
        if self.finished:
            self.metrics.finished_time = time.time()

    def output(self) -> RequestOutput:
        """A snapshot, which later steps do not change."""
        return RequestOutput(
            request_id=self.id,
            prompt=self.prepared.text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs,
            outputs=[completion.output() for completion in self.completions],
            finished=self.finished,
            metrics=replace(self.metrics, num_preemptions=sum(each.preemptions for each in self.sequences)),
            num_cached_tokens=self.sequences[0].cached_tokens or 0,
            media=list(self._media_reports()),
            _tensors=tuple(self.tensors) if self.finished else (),
        )

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        """One list for all snapshots: a copy for each token would cost more than the rest of them."""
        return list(self.prepared.prompt.token_ids)

    def _media_reports(self) -> list[MediaReport]:
        if self._media is None or self.finished:
            encoded = {span.start for sequence in self.sequences for span in sequence.encoded}
            self._media = [
                replace(report, cached=tuple(start not in encoded for start, _ in report.spans))
                for report in self.prepared.media
            ]
        return self._media
