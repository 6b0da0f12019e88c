"""An `AsyncLLM` as routes see it: under the server's names, adapters and rules."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from fastapi import Response

from foveal.engine.aio.admission import Ticket
from foveal.engine.aio.async_llm import AsyncLLM
from foveal.engine.aio.output_collector import OutputCollector
from foveal.engine.request import Delta, Job
from foveal.errors import ConfigError, Place, RequestError, at
from foveal.options.engine import EngineConfig
from foveal.parsers.hermes_prompt import present_tools
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.inputs import Chat
from foveal.prompt.size_limits import check_bulk
from foveal.server.adapters import ServedAdapters
from foveal.server.protocol.replies import BYTES_PER_VALUE, Encoding
from foveal.server.protocol.requests import TemplateFields
from foveal.server.protocol.results import in_order_of_calls
from foveal.server.protocol.types import MAX_PROMPTS
from foveal.server.protocol.wire import Events, Json, json_response
from foveal.server.settings import ServerSettings
from foveal.worker.heads import BUILT_IN_TASKS

# A template would drop these, and the answer would seem to have heeded them.
_FOREIGN_MESSAGE_FIELDS = {"images": "image_url parts in content", "function_call": "tool_calls"}
_FEW_LOGPROBS = 64  # tokens' worth, which the event loop can spell without a pause

Chunks: TypeAlias = Callable[[int, Delta, Delta], bytes]
"""From a job's index, what is new of it, and all of it so far, to the events that tell a client."""


class Service:
    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: ServerSettings,
        *,
        trusted: bool = False,
        **options: Any,
    ) -> None:
        """Only `trusted` requests may read any local file."""
        self.settings, self.name, self.started = settings, settings.model_names[0], int(time.time())
        config = EngineConfig.from_options(model, options)
        self.llm = AsyncLLM.from_config(config, self.name, settings.request_memory_bytes, trusted=trusted)
        self.info = self.llm.info
        self.adapters = ServedAdapters(self.llm, settings.model_names)
        try:
            self.call_syntax = self.info.tool_syntax(self.info.tokenizer)
            for name, path in settings.lora_modules.items():
                self.adapters.by_name[name] = self.adapters.read(name, path)
        except RequestError as error:
            self.close()
            raise ConfigError(f"--lora-modules: {error}") from None
        except ConfigError:
            self.close()
            raise

    def close(self) -> None:
        self.llm.close()

    def name_for(self, model: str | None) -> str:
        """That which a reply carries."""
        return model if model and model not in self.settings.model_names else self.name

    def chat(
        self,
        messages: Sequence[Json],
        template: TemplateFields,
        tools: Sequence[Json] = (),
        places: Sequence[Place | None] | None = None,
    ) -> Chat:
        """`places` says where in the body each message came from, if not from `messages`."""
        if template.chat_template is not None and not self.settings.trust_request_chat_template:
            raise RequestError(
                "chat_template is refused unless the server has --trust-request-chat-template.",
                "chat_template",
            )
        check_bulk([messages, tools], self.info.max_length)
        places = places or [Place("messages", index) for index in range(len(messages))]
        for place, message in zip(places, messages, strict=True):
            for name, instead in _FOREIGN_MESSAGE_FIELDS.items():
                if message.get(name):
                    with at(place):
                        raise RequestError(f"{name} is not supported; send {instead}.", "messages")
        order = in_order_of_calls(messages)
        messages, places = [messages[index] for index in order], [places[index] for index in order]
        source = template.chat_template or self.info.chat_template or ""
        shown, tools = present_tools(messages, places, tools, source)
        options = ChatOptions(
            template.chat_template,
            template.add_generation_prompt,
            template.continue_final_message,
            tools,
            template.template_variables(source),
        )
        return Chat(shown, options, [*[Place("tools")] * (len(shown) - len(messages)), *places])

    async def answer(
        self,
        ticket: Ticket,
        jobs: Sequence[Job],
        whole: Callable[[Sequence[Delta]], object],
        chunks: Chunks | None = None,
        encoding: Encoding = "float",
    ) -> Response | Events:
        """Runs the jobs. The reply is a stream if there is `chunks`, and else the JSON of `whole`."""
        size = BYTES_PER_VALUE[encoding]
        outputs = await self.llm.submit(ticket, jobs, streams=chunks is not None, bytes_per_value=size)
        if chunks:
            await outputs.wait()
            return _events(ticket, outputs, chunks)
        finished = await outputs.whole()
        for job, output in zip(jobs, finished, strict=True):
            if job.task not in (None, *BUILT_IN_TASKS):  # only now is the size of a head's output known
                ticket.charge(output.tensors[0].numel() * size)
        return await ticket.run(lambda: json_response(whole(finished)))


def check_batch(count: int, field: str) -> None:
    if not 0 < count <= MAX_PROMPTS:
        raise RequestError(f"{field} has {count} prompts; a request takes 1 to {MAX_PROMPTS}.", field)


async def _events(ticket: Ticket, outputs: OutputCollector, chunks: Chunks) -> Events:
    totals: dict[int, Delta] = {}
    async for index, new in outputs:
        so_far = totals[index] = totals[index].add(new) if index in totals else new
        logprobs = sum(len(answer.logprobs or ()) for answer in so_far.outputs)
        spell = partial(chunks, index, new, so_far)
        is_bulky = logprobs > _FEW_LOGPROBS or so_far.prompt_logprobs or so_far.tensors
        yield await ticket.run(spell) if is_bulky else spell()
