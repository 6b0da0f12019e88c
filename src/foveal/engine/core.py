"""The engine's steps: schedule, execute, commit. It has no thread of its own."""

import random
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count
from typing import NamedTuple

from foveal.core.step import (
    FORBIDDEN,
    Executor,
    HeadCall,
    PromptLogprobs,
    Readout,
    Sampling,
    Step,
    StepResult,
)
from foveal.engine.detokenizer import Detokenizer, named_logprobs
from foveal.engine.interrupts import critical_section
from foveal.engine.request import Request
from foveal.errors import EngineError, FovealError, RequestError
from foveal.scheduler.pacing import STEP_SECONDS, UNWATCHED_STEPS, Pacer
from foveal.scheduler.scheduler import Progress, Scheduler
from foveal.scheduler.sequence import Sequence
from foveal.speculative.speculator import Speculator
from foveal.tokenizer.tokenizer import Tokenizer


class _Flight(NamedTuple):
    step: Step
    started: float
    result: Future[StepResult]


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        max_length: int,
        seed: int | None,
        most_drafts: int,
    ) -> None:
        self.scheduler = scheduler
        self.encode_seconds = 0.0  # of the last step
        self.executor = executor
        self._execute = executor.submit
        self._flights: deque[_Flight] = deque()  # the oldest first
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._max_length = max_length
        self._seeds = random.Random(seed)
        self._pacer = Pacer()
        self._speculator = Speculator(most_drafts)
        self.drafts = most_drafts > 0
        self._left_unfinished = False  # the worker holds part of an encode, which takes a step to drop
        self._sequence_ids = count()
        self._owners: dict[int, tuple[Request, Detokenizer]] = {}  # of the sequences that have not ended

    @property
    def is_busy(self) -> bool:
        return bool(self._owners or self._flights) or self._left_unfinished

    @critical_section()
    def add(self, request: Request) -> None:
        prepared, params = request.prepared, request.params
        eos_ids = frozenset() if params.ignore_eos else self._eos_ids
        stop_ids = eos_ids.union(params.stop_token_ids or ())
        length = len(prepared.prompt.token_ids) + (
            self._max_length if params.max_tokens is None else params.max_tokens
        )
        for index in range(params.n):
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed + index
            sampling = Sampling(
                params, seed, stop_ids, keeps_states=index == 0 and request.readout is not None
            )
            sequence = Sequence(
                next(self._sequence_ids),
                prepared.prompt,
                sampling,
                min(length, self._max_length),
                _readouts(request) if index == 0 else (),
                request.call,
                request.job.priority,
            )
            matcher = request.constraint.copy() if request.constraint else None
            detokenizer = Detokenizer(index, params, self._tokenizer, eos_ids, matcher, request.thinking)
            request.sequences.append(sequence)
            request.detokenizers.append(detokenizer)
            self._owners[sequence.id] = request, detokenizer
            self._speculator.add(sequence.id, request.reference, matcher, request.metrics)
            self.scheduler.add(sequence)

    @critical_section()
    def abort(self, request: Request) -> None:
        """Does nothing to a request that has finished."""
        if request.finished:
            return
        for sequence, detokenizer in zip(request.sequences, request.detokenizers, strict=True):
            detokenizer.finish("abort")
            self._end(sequence)
        request.note_progress(has_token=False)

    def reset_encoder_cache(self) -> None:
        """Frees the encoded rows that no request is reading."""
        with critical_section():
            self.scheduler.units.forget()
        if self.scheduler.units.evicted and not self.is_busy:  # only a step tells the worker
            self.step()

    def step(self, *, paced: bool = False) -> list[Request]:
        """Returns the requests that moved. One that failed has its `error`, and has ended.

        A `paced` step is kept short while a stream runs, and can always end part way through an encode.
        """
        try:
            self._launch(paced)
            step, started, future = self._flights.popleft()
            return self._commit(step, started, future.result())
        except BaseException:  # later steps cannot be committed without this one, so all are planned again
            self._flights.clear()
            self._left_unfinished = False
            raise

    @critical_section()
    def _commit(self, step: Step, started: float, result: StepResult) -> list[Request]:
        moved: dict[Request, bool] = {}
        if step.encode or step.evict:
            self._left_unfinished = bool(result.unfinished_units)
        self.encode_seconds = result.encode_seconds
        seconds = time.time() - started - result.encode_seconds
        if any(len(chunk.token_ids) > 1 + len(chunk.drafts) for chunk in step.chunks):
            self._pacer.observe(sum(len(chunk.token_ids) for chunk in step.chunks), seconds)
        self._speculator.observe(step, seconds)
        for progress in self.scheduler.commit(step, result):
            if progress.sequence.id in self._owners:  # unless a sibling failed
                request, detokenizer = self._owners[progress.sequence.id]
                request.metrics.first_scheduled_time = request.metrics.first_scheduled_time or started
                moved[request] = moved.get(request, False) or bool(progress.samples or progress.readouts)
                try:
                    self._advance(request, detokenizer, progress)
                except FovealError as error:
                    request.error = error.with_traceback(None)  # whose frames would hold the request
                    self.abort(request)
        for request, has_token in moved.items():
            request.note_progress(has_token=has_token)
        return list(moved)

    def _launch(self, paced: bool) -> None:
        while len(self._flights) < self.scheduler.depth:
            in_flight = [flight.step for flight in self._flights]
            propose = self._speculator.propose if self.drafts else None
            is_paced = paced and any(sequence.is_decoding for sequence in self._streams())
            with critical_section():
                step = self.scheduler.schedule(
                    self._pacer.prompt_tokens if is_paced else None, in_flight, propose
                )
            if in_flight and not (step.chunks or step.encode):
                return
            if paced:
                step.encode_seconds = STEP_SECONDS * (1 if any(self._streams()) else UNWATCHED_STEPS)
            started = time.time()
            for chunk in step.chunks:
                if chunk.metadata and (matcher := self._owners[chunk.sequence_id][1].matcher):
                    chunk.metadata = chunk.metadata._replace(allowed=matcher.allowed())
            self._flights.append(_Flight(step, started, self._execute(step)))

    def _streams(self) -> Iterator[Sequence]:
        return (each for key, each in self.scheduler.running.items() if self._owners[key][0].is_streamed)

    def _advance(self, request: Request, detokenizer: Detokenizer, progress: Progress) -> None:
        sequence, samples, error, ended, readouts, drafted = progress
        if failure := detokenizer.matcher and detokenizer.matcher.error():
            raise failure
        if error is not None:
            raise RequestError(error) if error.endswith(FORBIDDEN) else EngineError(error)
        for asked, given in zip(request.sequences[0].readouts, readouts, strict=False):
            if isinstance(asked, PromptLogprobs):  # nothing comes before the first token
                request.prompt_logprobs = [None, *(named_logprobs(row, self._tokenizer) for row in given)]
            else:
                request.tensors.append(given)
        for taken, sample in enumerate(samples, 1):
            if sample.state is not None and not readouts:  # the first is the prompt's last row
                request.tensors.append(sample.state)
            detokenizer.accept(sample, is_last=ended and taken == len(samples))
            if detokenizer.finish_reason:
                break
        if drafted:
            self._speculator.count(
                sequence.id, drafted, taken - 1, has_prediction=bool(request.params.prediction)
            )
        if ended and not samples:  # it wanted no answer
            detokenizer.finish("stop")
        if detokenizer.finish_reason:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._speculator.remove(sequence.id)
        self._owners.pop(sequence.id, None)


def _readouts(request: Request) -> tuple[Readout, ...]:
    prepared, params = request.prepared, request.params
    token_ids, readout = prepared.prompt.token_ids, request.readout
    if isinstance(readout, HeadCall):
        readout = readout._replace(token_ids=token_ids, media=prepared.media)
    logprobs = None if params.prompt_logprobs is None else PromptLogprobs(params.prompt_logprobs, token_ids)
    return tuple(each for each in (readout, logprobs) if each is not None)
