"""The engine as routes see it: prompts are planned under the server's rules, then run."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

from foveal.engine.base import BaseLLM
from foveal.engine.dispatcher import Dispatcher
from foveal.engine.intake import Ticket
from foveal.engine.jobs import Job
from foveal.engine.mailbox import Mailbox
from foveal.errors import RequestError
from foveal.outputs import RequestOutput
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned
from foveal.prompt.template import ChatOptions
from foveal.sampling_params import SamplingParams
from foveal.server.bodies import MediaFields, TemplateFields
from foveal.server.ceilings import check_ceilings
from foveal.server.settings import ServerSettings
from foveal.server.tool_prompts import present_tools
from foveal.server.wire import Events, Json, Refusal

_MAX_PROMPTS = 1024  # in one request
_BYTES_PER_TOKEN, _LISTS_PER_PROMPT = 8, 8  # each answer keeps one more list of its prompt's ids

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
        self.dispatcher = Dispatcher(engine, self.name, settings.request_memory_bytes)
        self._add_gauges()

    def close(self) -> None:
        self.dispatcher.close()
        self._parts = None

    def admit(self) -> Ticket:
        return self.dispatcher.intake.admit(self.settings.max_num_queued_reqs)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.settings.model_names:
            raise Refusal(404, f"The model {name!r:.200} is not served here; {self.name!r} is.", "model")

    def checked(self, params: SamplingParams) -> SamplingParams:
        return self._engine.checked(params)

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
        messages, tools = present_tools(messages, tools, self.planner.template(template.chat_template))
        chat = ChatOptions(
            template.chat_template,
            template.add_generation_prompt,
            template.continue_final_message,
            tools,
            template.chat_template_kwargs,
        )
        return self._allowed(self.planner.plan_chat(messages, chat, self._media(media), room, cache_salt))

    def plan_prompt(self, prompt: Mapping[str, Any], media: MediaFields, room: Room) -> Planned:
        return self._allowed(self.planner.plan_prompt(prompt, self._media(media), room))

    async def stream(
        self,
        ticket: Ticket,
        jobs: Sequence[Job],
        request_id: str,
        spell: Callable[[int, RequestOutput], bytes],
    ) -> Events:
        """`spell` gets a job's index and its newest output, and gives the events that tell what is new."""
        # With logprobs, a reader that fell behind could be owed megabytes.
        is_bulky = any(job.params.logprobs is not None for job in jobs)
        async with aclosing(self._outputs(ticket, jobs, request_id, streams=True)) as outputs:
            async for index, output in outputs:
                yield await ticket.run(partial(spell, index, output)) if is_bulky else spell(index, output)

    async def finish(self, ticket: Ticket, jobs: Sequence[Job], request_id: str) -> list[RequestOutput]:
        async with aclosing(self._outputs(ticket, jobs, request_id, streams=False)) as outputs:
            finished = {index: output async for index, output in outputs if output.finished}
        return [finished[index] for index in range(len(jobs))]

    def _outputs(self, ticket: Ticket, jobs: Sequence[Job], request_id: str, *, streams: bool) -> _Outputs:
        """An error in one job ends them all."""
        tokens = sum(
            len(planned.layout.token_ids) * (params.n + _LISTS_PER_PROMPT) for planned, params in jobs
        )
        ticket.charge(_BYTES_PER_TOKEN * tokens)
        answers = [self.dispatcher.answer(ticket, job, request_id, Mailbox(streams=streams)) for job in jobs]
        return _only(answers[0]) if len(answers) == 1 else _merged(answers)

    def _media(self, media: MediaFields) -> MediaOptions:
        return MediaOptions.checked(self.planner.processor, media.mm_processor_kwargs, media.media_io_kwargs)

    def _allowed(self, planned: Planned) -> Planned:
        check_ceilings(planned, self.planner.settings.media_options)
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
        gauge(
            "request_memory_bytes",
            "Bodies, downloads and pixels that requests hold.",
            lambda: budget.input_bytes + budget.pixel_bytes,
        )


def check_batch(count: int, field: str) -> None:
    if not 0 < count <= _MAX_PROMPTS:
        raise RequestError(f"{field} has {count} prompts; a request takes 1 to {_MAX_PROMPTS}.", field)


async def _only(answer: AsyncGenerator[RequestOutput, None]) -> _Outputs:
    async with aclosing(answer):
        async for output in answer:
            yield 0, output


async def _merged(answers: Sequence[AsyncGenerator[RequestOutput, None]]) -> _Outputs:
    newest: dict[int, RequestOutput | Exception] = {}  # a slow reader must not hold back a job's release
    moved = asyncio.Event()

    async def follow(index: int) -> None:
        try:
            async for output in answers[index]:
                newest[index] = output
                moved.set()
        except Exception as error:
            error.args = (f"prompt[{index}]: {error}",)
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
