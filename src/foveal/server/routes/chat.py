"""`/v1/chat/completions`"""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import Field

from foveal import checks
from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.prompt.layout import Room
from foveal.sampling_params import MAX_LOGPROBS
from foveal.server.exchange import Reply, post
from foveal.server.parsers.hermes import ToolCall
from foveal.server.protocol import types
from foveal.server.protocol.replies import Cursor, is_early, media_field, new_id, token_logprobs, usage
from foveal.server.protocol.requests import (
    Body,
    BookkeepingFields,
    Fields,
    MediaFields,
    SamplingFields,
    StreamOptions,
    TemplateFields,
)
from foveal.server.protocol.tools import ResponseFormat, Tools, ToolUse, format_constraint
from foveal.server.protocol.types import Listed
from foveal.server.protocol.wire import DONE, Json, event, json_response
from foveal.server.service import Service, job_with_answer

router = APIRouter()


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(Body, SamplingFields, MediaFields, TemplateFields, BookkeepingFields):
    prompt_fields = ("messages",)
    spellings = (
        ("max_tokens", "max_completion_tokens"),
        ("structured_outputs", "structured_outputs"),
        ("structured_outputs", "response_format"),
        ("structured_outputs", "tools"),
    )

    messages: types.Messages
    max_tokens: types.Positive | None = None
    max_completion_tokens: types.Positive | None = None
    logprobs: bool = False
    top_logprobs: types.LogprobCount = 0
    prompt_logprobs: types.LogprobCount | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    modalities: Listed[Literal["text"]] | None = None
    prediction: Json | None = None  # a hint for speed
    cache_salt: types.Salt | None = None
    return_token_ids: bool = False

    def tool_use(self) -> ToolUse:
        choice = self.tool_choice
        mode, name = (choice, None) if isinstance(choice, str) else ("required", choice.function.name)
        return ToolUse.of([tool.function for tool in self.tools], mode, name, self.parallel_tool_calls)


@post(router, "/v1/chat/completions", ChatBody)
async def chat_completions(service: Service, ticket: Ticket, body: ChatBody) -> Reply:
    """Answers a conversation of text, images and video."""
    job, tools = await ticket.run(lambda: _plan(service, body))
    reply = _Reply(service, body, job, tools)
    if body.stream:
        return service.stream(ticket, [job], reply.id, reply.chunks)
    (output,) = await service.finish(ticket, [job], reply.id)
    return await ticket.run(lambda: json_response(reply.whole(output)))


def _plan(service: Service, body: ChatBody) -> tuple[Job, ToolUse]:
    if checks.integer("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS) and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    tools = body.tool_use()
    params = service.chat_params(
        body,
        tools,
        format_constraint(body.response_format, body.structured_outputs),
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    room = Room(params.max_tokens, body.drop_oldest_media)
    planned = service.plan_chat(body.messages, tools.definitions(), body, body, room, body.cache_salt)
    return job_with_answer(planned, params, service.adapters.for_model(body.model)), tools


class _Reply:
    def __init__(self, service: Service, body: ChatBody, job: Job, tools: ToolUse) -> None:
        self.id = new_id("chatcmpl-")
        self._body, self._params, self._tokenizer = body, job.params, service.planner.tokenizer
        self._head = {"id": self.id, "created": int(time.time()), "model": service.name_for(body.model)}
        self._readers = [(Cursor(job.params.logprobs), tools.parser()) for _ in range(job.params.n)]
        self._has_begun = False

    def whole(self, output: RequestOutput) -> Json:
        choices = [choice for answer in output.outputs if (choice := self._choice(answer))]
        for choice in choices:
            message = choice["message"] = {"role": "assistant", **choice.pop("delta")}
            message.setdefault("content", None if "tool_calls" in message else "")
            for call in message.get("tool_calls", ()):
                del call["index"]
        rest = {"choices": choices, "usage": usage([output]), **self._about_prompt(output)}
        return {**self._head, "object": "chat.completion", **rest}

    def chunks(self, _: int, output: RequestOutput) -> bytes:
        if is_early(output, self._params):
            return b""
        head, options = {**self._head, "object": "chat.completion.chunk"}, self._body.stream_options
        chunks = [{**head, "choices": [c]} for answer in output.outputs if (c := self._choice(answer))]
        if not self._has_begun:
            self._has_begun = True
            chunks[:0] = [{**head, "choices": [_opening(answer.index)]} for answer in output.outputs]
            chunks[0] |= self._about_prompt(output)
        if options.continuous_usage_stats:
            so_far = usage([output])
            chunks = [{**chunk, "usage": so_far} for chunk in chunks]
        if output.finished and options.include_usage:
            chunks.append({**head, "choices": [], "usage": usage([output])})
        return b"".join(map(event, chunks)) + (DONE if output.finished else b"")

    def _about_prompt(self, output: RequestOutput) -> Json:
        ids = {"prompt_token_ids": output.prompt_token_ids} if self._body.return_token_ids else {}
        scores = {"prompt_logprobs": output.prompt_logprobs} if output.prompt_logprobs else {}
        return {**ids, **scores, **media_field(output)}

    def _choice(self, answer: CompletionOutput) -> Json | None:
        """What is new in an answer, if anything."""
        cursor, parser = self._readers[answer.index]
        if (new := cursor.advance(answer)) is None:
            return None
        calls_before, delta = parser.calls, dict[str, object]()
        pieces = parser.push(new.text, is_last=cursor.finished)
        if text := "".join(piece for piece in pieces if isinstance(piece, str)):
            delta["content"] = text
        if calls := [piece for piece in pieces if isinstance(piece, ToolCall)]:
            delta["tool_calls"] = [
                {"index": index, "id": new_id("call_"), "type": "function", "function": call._asdict()}
                for index, call in enumerate(calls, calls_before)
            ]
        if not (delta or new.scores or cursor.finished or self._body.return_token_ids):
            return None
        choice: Json = {"index": answer.index, "delta": delta, "logprobs": None, "finish_reason": None}
        if self._body.logprobs:
            choice["logprobs"] = {"content": list(token_logprobs(new.scores, self._tokenizer))}
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids
        if cursor.finished:
            called = parser.calls and answer.finish_reason == "stop"
            choice["finish_reason"] = "tool_calls" if called else answer.finish_reason
            choice["stop_reason"] = answer.stop_reason
        return choice


def _opening(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
