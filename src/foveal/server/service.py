"""The engine as routes see it: prompts are planned under the server's rules, then run."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from foveal.engine.admission import Ticket
from foveal.engine.base import BaseLLM
from foveal.engine.dispatcher import Dispatcher
from foveal.engine.jobs import Job
from foveal.engine.mailbox import Mailbox
from foveal.errors import ConfigError, FovealError, Place, RequestError
from foveal.lora.request import Adapter
from foveal.outputs import RequestOutput
from foveal.prompt.bulk import check_bulk
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned
from foveal.sampling_params import SamplingParams
from foveal.server.adapters import ServedAdapters
from foveal.server.media_limits import check_ceilings
from foveal.server.parsers.hermes_prompt import present_tools
from foveal.server.places import messages_known_as
from foveal.server.protocol.requests import MediaFields, SamplingFields, TemplateFields
from foveal.server.protocol.tools import ToolUse
from foveal.server.protocol.types import MAX_PROMPTS
from foveal.server.protocol.wire import Events, Json
from foveal.server.settings import ServerSettings
from foveal.step import HeadCall, Pool

_BYTES_PER_TOKEN, _LISTS_PER_PROMPT = 8, 8  # each answer keeps one more list of its prompt's ids
_BYTES_PER_ANSWER = 2048  # its sequence, its completion and its part of the reply
_BYTES_PER_LOGPROB = 400  # as an object, and as text
# A template would drop these, and the answer would seem to have heeded them.
_FOREIGN_MESSAGE_FIELDS = {"images": "image_url parts in content", "function_call": "tool_calls"}

_Outputs: TypeAlias = AsyncGenerator[tuple[int, RequestOutput], None]


class Service(BaseLLM):
    """`checked` and the `plan_` methods grow with their input, and so belong in `Ticket.run`."""

    _reads_any_local_file = False

    def __init__(self, model: str | os.PathLike[str], settings: ServerSettings, **options: Any) -> None:
        super().__init__(model, **options)
        engine = self._engine
        self.settings = settings
        self.name = settings.model_names[0]
        self.started = int(time.time())
        self.planner = engine.planner
        self.max_length = engine.max_length
        self.vocab_size = engine.vocab_size
        self.default_params = engine.default_params
        self.pooler = engine.pooler
        self.adapters = ServedAdapters(engine.adapters, settings.model_names)
        try:
            for name, path in settings.lora_modules.items():
                self.adapters.offer(name, self.adapters.read(name, path))
        except RequestError as error:
            raise ConfigError(f"--lora-modules: {error}") from None
        self.dispatcher = Dispatcher(engine, self.name, settings.request_memory_bytes)
        self._add_gauges()

    def close(self) -> None:
        self.dispatcher.close()
        self._parts = None

    def check_model(self, name: str | None) -> None:
        self.adapters.for_model(name)

    def name_for(self, model: str | None) -> str:
        """That which a reply carries."""
        return model if model and model not in self.settings.model_names else self.name

    def checked(self, params: SamplingParams, *, answers: bool = True) -> SamplingParams:
        """Without `answers`, the request wants only what is read from its prompt."""
        own = self._engine.checked(params)
        if not answers:
            own.max_tokens = 0
        return own

    def chat_params(
        self, body: SamplingFields, tools: ToolUse, answer_format: Json | None, **own: Any
    ) -> SamplingParams:
        """Checked, with the one grammar that serves both the tools and the answer's format."""
        constraint = tools.constraint(answer_format)
        with tools.explaining(constraint):
            params = self.checked(body.sampling(self.default_params, structured_outputs=constraint, **own))
        tools.check_stops(params.stop or ())
        return params

    def plan_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        template: TemplateFields,
        media: MediaFields,
        room: Room,
        cache_salt: str | None = None,
    ) -> Planned:
        if template.chat_template is not None and not self.settings.trust_request_chat_template:
            raise RequestError(
                "chat_template is refused unless the server has --trust-request-chat-template.",
                "chat_template",
            )
        check_bulk([messages, tools], self.max_length)
        _check_message_fields(messages)
        shown, tools = present_tools(messages, tools, self.planner.template(template.chat_template))
        chat = ChatOptions(
            template.chat_template,
            template.add_generation_prompt,
            template.continue_final_message,
            tools,
            template.chat_template_kwargs,
        )
        places = [Place("tools")] * (len(shown) - len(messages))
        places += [Place("messages", index) for index in range(len(messages))]
        with messages_known_as(places):
            return self._allowed(self.planner.plan_chat(shown, chat, self._media(media), room, cache_salt))

    def plan_prompt(self, prompt: Mapping[str, Any], media: MediaFields, room: Room) -> Planned:
        return self._allowed(self.planner.plan_prompt(prompt, self._media(media), room))

    def plan_parts(
        self, parts: Sequence[object], media: MediaFields, room: Room, cache_salt: str | None
    ) -> Planned:
        return self._allowed(self.planner.plan_parts(parts, self._media(media), room, cache_salt))

    async def stream(
        self,
        ticket: Ticket,
        jobs: Sequence[Job],
        request_id: str,
        spell: Callable[[int, RequestOutput], bytes],
        field: str = "prompt",
    ) -> Events:
        """`spell` gets a job's index and its newest output, and gives the events that tell what is new."""
        # With logprobs or states, a reader could be owed megabytes.
        is_bulky = any(
            planned.readout or (params.logprobs, params.prompt_logprobs) != (None, None)
            for planned, params in jobs
        )
        async with aclosing(self._outputs(ticket, jobs, request_id, field, streams=True)) as outputs:
            async for index, output in outputs:
                yield await ticket.run(partial(spell, index, output)) if is_bulky else spell(index, output)

    async def finish(
        self, ticket: Ticket, jobs: Sequence[Job], request_id: str, field: str = "prompt"
    ) -> list[RequestOutput]:
        async with aclosing(self._outputs(ticket, jobs, request_id, field, streams=False)) as outputs:
            finished = {index: output async for index, output in outputs if output.finished}
        return [finished[index] for index in range(len(jobs))]

    def _outputs(
        self, ticket: Ticket, jobs: Sequence[Job], request_id: str, field: str, *, streams: bool
    ) -> _Outputs:
        """An error in one job ends them all, and names its place in the request's `field`."""
        ticket.charge(
            sum(
                params.n * _BYTES_PER_ANSWER + len(planned.layout.token_ids) * _bytes_per_token(params)
                for planned, params in jobs
            )
        )
        answers = []
        for job in jobs:
            likeliest = job.params.logprobs
            mailbox = Mailbox(streams=streams or likeliest is not None)
            answer = self.dispatcher.answer(ticket, job, request_id, mailbox)
            answers.append(answer if likeliest is None else _paying_for_logprobs(answer, ticket, likeliest))
        # Logprobs pile up however slow the reader is, so a task of their own must count them.
        is_plain = len(jobs) == 1 and jobs[0].params.logprobs is None
        return _only(answers[0]) if is_plain else _merged(answers, field)

    def _media(self, media: MediaFields) -> MediaOptions:
        return MediaOptions.checked(self.planner.processor, media.mm_processor_kwargs, media.media_io_kwargs)

    def _allowed(self, planned: Planned) -> Planned:
        check_ceilings(planned, self.planner.settings.media_options, self.planner.processor)
        return planned

    def _add_gauges(self) -> None:
        scheduler, intake = self._engine.core.scheduler, self.dispatcher.intake
        gauge, pages, budget = self.dispatcher.statistics.gauge, scheduler.pages, intake.budget
        gauge("num_requests_running", "Answers that the model is working on.", lambda: len(scheduler.running))
        gauge(
            "num_requests_waiting",
            "Requests being read or prepared, and answers in the scheduler's queue.",
            lambda: len(scheduler.waiting) + sum(ticket.is_waiting for ticket in list(intake.tickets)),
        )
        gauge(
            "kv_cache_usage_perc", "The share of the KV cache in use, to 1.", lambda: pages.held / pages.size
        )
        gauge("mm_cache_pinned", "Tiles and frames that answers are reading.", lambda: scheduler.units.pinned)
        gauge(
            "request_memory_bytes",
            "Bodies, downloads and pixels that requests hold.",
            lambda: budget.input_bytes + budget.pixel_bytes,
        )


def job_with_answer(planned: Planned, params: SamplingParams, adapter: Adapter | None) -> Job:
    return Job(replace(planned, adapter=adapter), params)


def job_without_answer(planned: Planned, readout: Pool | HeadCall, adapter: Adapter | None) -> Job:
    return Job(replace(planned, adapter=adapter, readout=readout), SamplingParams._without_answer())


def check_batch(count: int, field: str) -> None:
    if not 0 < count <= MAX_PROMPTS:
        raise RequestError(f"{field} has {count} prompts; a request takes 1 to {MAX_PROMPTS}.", field)


def _check_message_fields(messages: Sequence[Json]) -> None:
    for index, message in enumerate(messages):
        for name, instead in _FOREIGN_MESSAGE_FIELDS.items():
            if message.get(name):
                raise RequestError(f"messages[{index}]: {name} is not supported; send {instead}.", "messages")


def _bytes_per_token(params: SamplingParams) -> int:
    """Of a prompt."""
    logprobs = 0 if params.prompt_logprobs is None else params.n * (params.prompt_logprobs + 1)
    return _BYTES_PER_TOKEN * (params.n + _LISTS_PER_PROMPT) + _BYTES_PER_LOGPROB * logprobs


async def _paying_for_logprobs(
    answer: AsyncGenerator[RequestOutput, None], ticket: Ticket, likeliest: int
) -> AsyncGenerator[RequestOutput, None]:
    """As they come, since most answers end far short of their limit."""
    paid = 0
    async with aclosing(answer):
        async for output in answer:
            tokens = sum(len(each.token_ids) for each in output.outputs)
            try:
                ticket.charge((tokens - paid) * (likeliest + 1) * _BYTES_PER_LOGPROB)
            except RequestError as error:
                raise RequestError(
                    f"{error} Ask for fewer logprobs, tokens or answers.", "logprobs"
                ) from None
            paid = tokens
            yield output


async def _only(answer: AsyncGenerator[RequestOutput, None]) -> _Outputs:
    async with aclosing(answer):
        async for output in answer:
            yield 0, output


async def _merged(answers: Sequence[AsyncGenerator[RequestOutput, None]], field: str) -> _Outputs:
    newest: dict[int, RequestOutput | Exception] = {}  # a slow reader must not hold back a job's release
    moved = asyncio.Event()

    async def follow(index: int) -> None:
        try:
            async for output in answers[index]:
                newest[index] = output
                moved.set()
        except Exception as error:
            if len(answers) > 1 and isinstance(error, FovealError):
                error.path = (Place(field, index), *error.path)
            newest[index] = error
            moved.set()

    followers = [asyncio.create_task(follow(index)) for index in range(len(answers))]
    unfinished = len(answers)
    try:
        while unfinished:
            await moved.wait()
            moved.clear()
            for index in list(newest):
                if isinstance(update := newest.pop(index), Exception):
                    raise update
                unfinished -= update.finished
                yield index, update
    finally:
        for follower in followers:
            follower.cancel()
        await asyncio.wait(followers)
