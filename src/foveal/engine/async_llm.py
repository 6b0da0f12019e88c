"""The streaming engine, for asyncio. Its event loop only moves results."""

import asyncio
import os
import time
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from foveal.engine.base import BaseLLM, refuse_adapters
from foveal.engine.llm import Conversation, PromptInput
from foveal.engine.loop_thread import LoopThread
from foveal.errors import FovealError, RequestError
from foveal.outputs import RequestOutput
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned, Planner
from foveal.prompt.template import ChatOptions
from foveal.sampling_params import SamplingParams

_PREPARING_THREADS = 4


class _Mailbox:
    """Holds only the newest snapshot, so a slow reader costs no memory and misses nothing."""

    def __init__(self) -> None:
        self.aborted = False
        self._loop = asyncio.get_running_loop()
        self._filled = asyncio.Event()
        self._newest: RequestOutput | FovealError

    def post(self, update: RequestOutput | FovealError) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the reader's loop has closed
            self._loop.call_soon_threadsafe(self._put, update)

    def _put(self, update: RequestOutput | FovealError) -> None:
        self._newest = update
        self._filled.set()

    async def take(self) -> RequestOutput:
        await self._filled.wait()
        self._filled.clear()
        if isinstance(self._newest, FovealError):
            raise self._newest
        return self._newest


class AsyncLLM(BaseLLM):
    """Takes the options of `LLM`. Each output holds the whole answer so far.

    Cancelling the task that reads a stream, or closing the stream, aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._mailboxes: dict[str, _Mailbox] = {}
        self._pool = ThreadPoolExecutor(_PREPARING_THREADS, thread_name_prefix="foveal-media")
        self._loop_thread = LoopThread(self._engine.core)
        self._shut_down = weakref.finalize(self, _shut_down, self._loop_thread, self._pool)

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: object = None,
        drop_oldest_media: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        refuse_adapters(lora_request)

        def plan(planner: Planner, max_tokens: int | None) -> Planned:
            return planner.plan_prompt(prompt, MediaOptions(), Room(max_tokens, drop_oldest_media))

        return self._stream(plan, sampling_params, request_id)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: object = None,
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
        refuse_adapters(lora_request)
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )

        def plan(planner: Planner, max_tokens: int | None) -> Planned:
            media = MediaOptions.checked(planner.processor, mm_processor_kwargs, media_io_kwargs)
            return planner.plan_chat(messages, chat, media, Room(max_tokens, drop_oldest_media), cache_salt)

        return self._stream(plan, sampling_params, request_id)

    async def abort(self, request_id: str) -> None:
        """Its stream ends with the finish reason "abort". An unknown id may just have finished."""
        if request_id in self._mailboxes:
            self._mailboxes[request_id].aborted = True
            await asyncio.wrap_future(self._loop_thread.abort(request_id))

    async def reset_prefix_cache(self) -> bool:
        await asyncio.wrap_future(self._loop_thread.call(self._engine.core.scheduler.pages.forget))
        return True

    async def reset_mm_cache(self) -> None:
        await asyncio.wrap_future(self._loop_thread.call(self._engine.forget_media))

    def close(self) -> None:
        """Fails the requests in flight, ends the threads, and releases the weights. So does collection."""
        self._shut_down()
        self._parts = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _stream(
        self,
        plan: Callable[[Planner, int | None], Planned],
        given: SamplingParams | None,
        request_id: str | None,
    ) -> AsyncGenerator[RequestOutput, None]:
        arrival_time, planner, params = time.time(), self._engine.planner, self._engine.checked(given)
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._mailboxes:
            raise RequestError(f"The request {request_id!r} is still running.", "request_id")
        mailbox = self._mailboxes[request_id] = _Mailbox()
        try:
            preparing = self._pool.submit(lambda: planner.prepare(plan(planner, params.max_tokens)))
            added = self._loop_thread.add(
                request_id, await asyncio.wrap_future(preparing), params, arrival_time, mailbox.post
            )
            if mailbox.aborted:
                self._loop_thread.abort(request_id)
            await asyncio.wrap_future(added)
            while not (output := await mailbox.take()).finished:
                yield output
        finally:
            del self._mailboxes[request_id]
            self._loop_thread.abort(request_id)
        yield output


def _shut_down(loop_thread: LoopThread, pool: ThreadPoolExecutor) -> None:
    pool.shutdown(wait=False)
    loop_thread.stop()
