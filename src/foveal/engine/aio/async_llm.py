"""The engine's face for asyncio. Long work runs on other threads, and the event loop only waits for it."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from foveal.core.lora import Adapter, LoRARequest
from foveal.core.outputs import (
    CompletionOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    WatchOutput,
)
from foveal.engine.aio.admission import Admission, Ticket
from foveal.engine.aio.engine_loop import EngineLoop
from foveal.engine.aio.memory_budget import peak_pixel_bytes, result_bytes
from foveal.engine.aio.metrics import Metrics
from foveal.engine.aio.output_collector import OutputCollector
from foveal.engine.engine import Engine
from foveal.engine.forks import ForkGuard
from foveal.engine.llm import Conversation, PromptInput, chat_or_raw
from foveal.engine.public_tokenizer import PublicTokenizer
from foveal.engine.request import Delta, Job, Request
from foveal.errors import FovealError, RequestError
from foveal.live.watch import Watch, watch_output
from foveal.loader.checkpoint import Checkpoint
from foveal.media.cancellation import check_cancelled
from foveal.options.engine import REQUEST_MEMORY_BYTES, EngineConfig
from foveal.options.pooling import PoolingParams
from foveal.options.sampling import SamplingParams
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.files import File
from foveal.prompt.inputs import Chat, PromptOptions

_FEW_PROMPTS_AND_IMAGES = 32
_Result = TypeVar("_Result")


class _AbortedEarly(Exception):
    """Before the engine had the request."""


class _Principal(NamedTuple):
    ticket: Ticket
    lora: Adapter | None
    priority: int
    thread: asyncio.Lock  # Its parts take turns at one, so that a slow file leaves the rest of the pool free.


class AsyncLLM:
    """Takes the options of `LLM`. Each output holds the whole answer so far.

    Cancelling the task that reads a stream, or closing the stream, aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._start(Engine(EngineConfig.from_options(model, options)), os.fspath(model), REQUEST_MEMORY_BYTES)

    def get_tokenizer(self) -> PublicTokenizer:
        return self._engine.public_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's generation config, which a request gets if it passes no parameters."""
        return self.info.default_params.clone()

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        drop_oldest_media: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        options = PromptOptions(drop_oldest_media=drop_oldest_media)
        return self._generate(prompt, sampling_params, options, lora_request, priority, request_id)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        cache_salt: str | None = None,
        drop_oldest_media: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )
        options = PromptOptions(mm_processor_kwargs, drop_oldest_media, media_io_kwargs, cache_salt)
        return self._generate(
            Chat(messages, chat), sampling_params, options, lora_request, priority, request_id
        )

    async def watch(
        self,
        source: str | os.PathLike[str] | AsyncIterable[object] | Iterable[object],
        question: str,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> AsyncGenerator[WatchOutput, None]:
        """As `LLM.watch`. Several share the model, and the frames may come from an async iterable."""
        watch = Watch(self.info, question, options)
        params = self.info.default_params if sampling_params is None else sampling_params
        feed = watch.open(source, asyncio.get_running_loop())
        try:
            while window := await asyncio.wrap_future(feed.take()):
                job = Job(watch.chat(window), params, watch.prompt_options, lora_request)
                async with aclosing(self._stream(job, None)) as outputs:
                    (whole,) = [so_far async for so_far in outputs if so_far.finished]
                output = whole.output()
                yield watch_output(window, output, self.info.without_thoughts(output))
        finally:
            feed.stop()

    async def encode(
        self,
        prompt: PromptInput | Conversation,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields one output, as in vLLM, or none if the request is aborted."""
        given = chat_or_raw(prompt, ChatOptions(add_generation_prompt=add_generation_prompt), pooling=True)
        pooling = PoolingParams() if pooling_params is None else pooling_params
        options = PromptOptions(mm_processor_kwargs)
        job = Job(given, None, options, lora_request, pooling=pooling, priority=priority)
        async with aclosing(self._stream(job, request_id)) as outputs:
            async for so_far in outputs:
                if so_far.tensors:
                    yield so_far.pooling_output()

    async def abort(self, request_id: str) -> None:
        """Its stream ends with the finish reason "abort". An unknown id may just have finished."""
        if (ticket := self._tickets.get(request_id)) is None:
            return
        if ticket.is_waiting:
            ticket.fail(_AbortedEarly())
        else:
            ticket.is_wanted = False
            await asyncio.wrap_future(self._loop.call(self._loop.abort_unwanted))

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._loop.call(self._engine.reset_prefix_cache))
        return True

    async def reset_mm_cache(self) -> None:
        await asyncio.wrap_future(self._loop.call(self._engine.reset_mm_cache))

    def close(self) -> None:
        """Fails the requests in flight, ends the threads, and releases the weights. So does collection."""
        self._shut_down()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    # The methods from here to `submit` serve foveal's own server and batch jobs, and may change.

    @classmethod
    def from_config(
        cls,
        config: EngineConfig,
        name: str,
        memory_bytes: int = REQUEST_MEMORY_BYTES,
        *,
        trusted: bool,
        checkpoint: Checkpoint | None = None,
    ) -> Self:
        llm = cls.__new__(cls)
        llm._start(Engine(config, trusted=trusted, checkpoint=checkpoint), name, memory_bytes)
        return llm

    def on_behalf_of(self, ticket: Ticket, lora: Adapter | None, priority: int) -> Self:
        """A face whose requests are all parts of one, so that together they get its share of the engine."""
        face = copy(self)
        face._principal = _Principal(ticket, lora, priority, asyncio.Lock())
        return face

    async def in_pool(self, work: Callable[[], _Result]) -> _Result:
        """Long work on media, in the pool for that. It has a deadline, and is cancelled with its caller."""
        async with self._principal.thread if self._principal else nullcontext():
            with self._admit() as ticket:
                return await ticket.run(work, is_large=True)

    def health_error(self) -> str | None:
        return self._loop.health_error()

    def load_lora(self, request: LoRARequest) -> Adapter:
        """Blocks. The result can be a job's `lora`, whatever becomes of the files."""
        return self._engine.adapters.get(request)

    async def plan(self, ticket: Ticket, job: Job) -> Request:
        """Checks a job and lays out its tokens, but does not run it."""
        requests = await self._read(ticket, [job])
        await ticket.run(partial(self._engine.plan, requests), is_large=ticket.is_large)
        return requests[0]

    async def submit(
        self,
        ticket: Ticket,
        jobs: Sequence[Job],
        *,
        streams: bool,
        request_id: str = "",
        bytes_per_value: int = 0,
    ) -> OutputCollector:
        """Starts the jobs, which run until they end or the ticket is left. An error in one ends them all.

        They go from the planning pool to the preprocessing pool to the engine without a return to this loop.
        """
        self._loop.check_not_stalled()
        requests = await self._read(ticket, jobs)
        for request in requests:
            request.id, request.metrics.arrival_time = request_id, ticket.arrival_time
            request.is_streamed = streams
            if self._principal:  # nobody watches its tokens, so the engine need not shorten its steps
                request.call, request.is_streamed = ticket.whole, False
        # Logprobs are charged as they come.
        streams = streams or any(request.params.logprobs is not None for request in requests)
        collector = OutputCollector(ticket, len(jobs), streams=streams)
        ticket.start(partial(self._plan, requests, collector, bytes_per_value), is_large=ticket.is_large)
        return collector

    def _start(self, engine: Engine, name: str, memory_bytes: int) -> None:
        self.info, self.admission = engine.info, Admission(memory_bytes, engine.info.access.limits)
        self.metrics = Metrics(name, engine, self.admission)
        self._engine, self._loop = engine, EngineLoop(engine, self.metrics, self.admission.fail_unanswered)
        self._tickets: dict[str, Ticket] = {}
        self._principal: _Principal | None = None
        engine.fork_guard.survives = False
        self._shut_down = weakref.finalize(self, _shut_down, self.admission, self._loop, engine.fork_guard)

    def _admit(self) -> Ticket:
        return (
            self.admission.admit_part(self._principal.ticket) if self._principal else self.admission.admit()
        )

    async def _read(self, ticket: Ticket, jobs: Sequence[Job]) -> list[Request]:
        # Prompts can share a long text, such as a rerank's query, so that a small body is much work.
        ticket.is_small &= len(jobs) <= _FEW_PROMPTS_AND_IMAGES
        requests, downloads = await ticket.read(partial(self._engine.read, jobs))
        if ticket.owner:
            for request in requests:
                request.inputs = request.inputs.owned_by(ticket.owner)
        ticket.is_large = ticket.whole.is_large or _are_large(requests)
        for job in jobs:
            if self._engine.adapters.needs_download(job.lora):  # which must not hold a planning thread
                await ticket.fetch(partial(asyncio.to_thread, self._engine.adapters.get, job.lora))
        if downloads:
            with self.metrics.media_fetch.time():
                await ticket.fetch(partial(downloads.fetch, ticket.charge))
        return requests

    def _plan(self, requests: list[Request], collector: OutputCollector, bytes_per_value: int) -> None:
        """In the planning pool. It empties `requests`, as whatever holds one will hold its pixels."""
        ticket = collector.ticket
        length = self.info.max_length
        self._engine.plan(requests, lambda each: ticket.charge(result_bytes(each, length, bytes_per_value)))
        while requests:
            check_cancelled()
            preprocess = partial(self._preprocess, request := requests.pop(0), collector)
            if request.planned.layout.items:
                ticket.claim(
                    request.index, peak_pixel_bytes(request.planned.layout), preprocess, request.job.priority
                )
            else:
                preprocess()

    def _preprocess(self, request: Request, collector: OutputCollector) -> None:
        ticket = collector.ticket
        claim = ticket.claims.get(request.index)
        try:
            with self.metrics.media_decode.time() if claim else nullcontext():
                self._engine.preprocess(request)
        except FovealError as error:
            raise request.located(error) from error.__cause__
        if claim:
            ticket.budget.resize(claim, sum(unit.pixel_bytes for unit in request.prepared.prompt.units))
        self._loop.add(request, collector)
        ticket.is_waiting = False

    async def _generate(
        self,
        prompt: object,
        params: SamplingParams | None,
        options: PromptOptions,
        lora: LoRARequest | None,
        priority: int,
        request_id: str | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        params = self.info.default_params if params is None else params
        job = Job(prompt, params, options, lora, priority=priority)
        async with aclosing(self._stream(job, request_id)) as outputs:
            async for so_far in outputs:
                yield so_far.output()

    async def _stream(self, job: Job, request_id: str | None) -> AsyncGenerator[Delta, None]:
        """Yields the sum of the deltas so far. The id is free again by the last."""
        self._engine.fork_guard.check()
        name = uuid.uuid4().hex if request_id is None else request_id
        if name in self._tickets:
            raise RequestError(f"The request {name!r} is still running.", "request_id")
        if principal := self._principal:
            job = replace(job, lora=principal.lora, priority=principal.priority)
        with self._admit() as ticket:
            self._tickets[name] = ticket
            try:
                deltas = await self.submit(ticket, [job], streams=True, request_id=name)
                _, so_far = await anext(deltas)
                while not so_far.finished:
                    yield so_far
                    so_far.add((await anext(deltas))[1])
            except _AbortedEarly:
                so_far = _aborted(name, job.params.n if job.params else 1, ticket.arrival_time)
            finally:
                del self._tickets[name]
        yield so_far


def _are_large(requests: Sequence[Request]) -> bool:
    """Only a scan tells how long a video or a document is, so each counts as large."""
    items = [each for request in requests for each in request.inputs.attachments]
    has_file = any(each.modality == "video" or isinstance(each.source, File) for each in items)
    return has_file or len(requests) + len(items) > _FEW_PROMPTS_AND_IMAGES


def _shut_down(admission: Admission, loop: EngineLoop, fork_guard: ForkGuard) -> None:
    if not fork_guard.is_lost:  # the threads are then the parent's, and may have held any lock
        admission.close()
        loop.stop()


def _aborted(request_id: str, samples: int, arrival_time: float) -> Delta:
    return Delta(
        request_id=request_id,
        prompt=None,
        prompt_token_ids=[],
        prompt_logprobs=None,
        outputs=[CompletionOutput(index, "", [], None, None, "abort", None) for index in range(samples)],
        finished=True,
        metrics=RequestMetrics(arrival_time),
        num_cached_tokens=0,
        media=[],
        tensors=[],
    )
