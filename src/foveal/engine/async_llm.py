"""The streaming engine, for asyncio. Its event loop only moves results."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self

from foveal.engine.admission import Ticket
from foveal.engine.base import BaseLLM
from foveal.engine.dispatcher import Dispatcher
from foveal.engine.jobs import Job, Plan, chat_plan, generation_job, pooling_job, pooling_plan, raw_plan
from foveal.engine.llm import Conversation, PromptInput
from foveal.engine.mailbox import Mailbox
from foveal.errors import RequestError
from foveal.lora.request import LoRARequest
from foveal.outputs import CompletionOutput, PoolingRequestOutput, RequestMetrics, RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompt.chat_template import ChatOptions
from foveal.sampling_params import SamplingParams

_Outputs = AsyncGenerator[RequestOutput, None]


@dataclass(frozen=True)
class _Stream:
    ticket: Ticket
    mailbox: Mailbox
    start: asyncio.Task[tuple[RequestOutput, _Outputs]]  # ends with the first output


class AsyncLLM(BaseLLM):
    """Takes the options of `LLM`. Each output holds the whole answer so far.

    Cancelling the task that reads a stream, or closing the stream, aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._streams: dict[str, _Stream] = {}
        self._dispatcher = Dispatcher(self._engine, os.fspath(model))
        self._shut_down = weakref.finalize(self, self._dispatcher.close)

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        drop_oldest_media: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._generate(
            raw_plan(prompt, None, drop_oldest_media), sampling_params, request_id, lora_request
        )

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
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
        plan = chat_plan(messages, chat, mm_processor_kwargs, drop_oldest_media, media_io_kwargs, cache_salt)
        return self._generate(plan, sampling_params, request_id, lora_request)

    async def encode(
        self,
        prompt: PromptInput | Conversation,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """Yields one output, as in vLLM, or none if the request is aborted."""
        plan = pooling_plan(prompt, add_generation_prompt, mm_processor_kwargs)
        outputs = self._stream(
            lambda: pooling_job(self._engine, plan, pooling_params, None, lora_request), 1, request_id
        )
        async with aclosing(outputs):
            async for output in outputs:
                if output._tensors:
                    yield PoolingRequestOutput._of(output)

    async def abort(self, request_id: str) -> None:
        """Its stream ends with the finish reason "abort". An unknown id may just have finished."""
        if (stream := self._streams.get(request_id)) is None:
            return
        if stream.ticket.is_waiting:
            stream.start.cancel()
        else:
            await asyncio.wrap_future(self._dispatcher.loop_thread.abort(stream.mailbox))

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._dispatcher.loop_thread.call(self._engine.core.scheduler.pages.forget))
        return True

    async def reset_mm_cache(self) -> None:
        await asyncio.wrap_future(self._dispatcher.loop_thread.call(self._engine.forget_media))

    def close(self) -> None:
        """Fails the requests in flight, ends the threads, and releases the weights. So does collection."""
        self._shut_down()
        self._parts = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _generate(
        self, plan: Plan, params: SamplingParams | None, request_id: str | None, adapter: object
    ) -> _Outputs:
        samples = params.n if isinstance(params, SamplingParams) else 1
        return self._stream(lambda: generation_job(self._engine, plan, params, adapter), samples, request_id)

    async def _stream(self, make_job: Callable[[], Job], samples: int, request_id: str | None) -> _Outputs:
        name = uuid.uuid4().hex if request_id is None else request_id
        if name in self._streams:
            raise RequestError(f"The request {name!r} is still running.", "request_id")
        mailbox = Mailbox(streams=True)

        async def begin(ticket: Ticket) -> tuple[RequestOutput, _Outputs]:
            outputs = self._dispatcher.answer(ticket, await ticket.run(make_job), name, mailbox)
            return await anext(outputs), outputs

        with self._dispatcher.intake.admit() as ticket:
            # A task of its own, so that `abort` can end the wait without cancelling the reader.
            start = asyncio.create_task(begin(ticket))
            self._streams[name] = _Stream(ticket, mailbox, start)
            try:
                await asyncio.wait([start])
                if start.cancelled():
                    output = _aborted(name, samples, ticket.arrival_time)
                else:
                    output, rest = start.result()
                    async with aclosing(rest):
                        while not output.finished:
                            yield output
                            output = await anext(rest)
            finally:
                del self._streams[name]
                start.cancel()
                self._dispatcher.loop_thread.abort(mailbox)
        yield output


def _aborted(request_id: str, samples: int, arrival_time: float) -> RequestOutput:
    """For a request that never reached the engine."""
    return RequestOutput(
        request_id=request_id,
        prompt=None,
        prompt_token_ids=[],
        prompt_logprobs=None,
        outputs=[CompletionOutput(index, "", [], None, None, "abort", None) for index in range(samples)],
        finished=True,
        metrics=RequestMetrics(arrival_time),
        num_cached_tokens=0,
        media=[],
    )
