"""`/v1/chat/completions`"""

import time
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field, model_validator

from foveal.core.outputs import CompletionOutput, RequestOutput
from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.errors import RequestError
from foveal.options.unknown_fields import instead
from foveal.parsers.answers import AnswerParser, Thought
from foveal.parsers.tool_calls import ToolCall, ToolSyntax
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import answer_scores, media_field, new_id, token_logprobs, usage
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
from foveal.server.protocol.unsupported import limits_other_than
from foveal.server.protocol.wire import DONE, Json, event
from foveal.server.service import Service
from foveal.utils.notices import notice_once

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
    unsupported = limits_other_than("max_completion_tokens") | instead(
        "Put the continued message before the answer yourself.", "echo"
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
    prediction: Json | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_one_limit(cls, given: Any) -> Any:
        """Clients that send the newer field may leave any number in the older."""
        is_replaced = isinstance(given, dict) and given.get("max_completion_tokens") is not None
        return (
            {**given, "max_tokens": 1}
            if is_replaced and type(given.get("max_tokens")) in (int, float)
            else given
        )

    def predicted_text(self) -> str | None:
        """It cannot change an answer, so a form that is not understood is only logged."""
        match self.prediction:
            case {"content": str(text)}:
                return _whole_characters(text)
            case {"content": list(parts)} if all(
                isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts
            ):
                return _whole_characters("".join(part["text"] for part in parts))
            case dict():
                notice_once('prediction has no effect unless it is {"type": "content", "content": TEXT}.')
        return None

    def tool_use(self, syntax: ToolSyntax) -> ToolUse:
        choice = self.tool_choice
        mode, name = (choice, None) if isinstance(choice, str) else ("required", choice.function.name)
        return ToolUse.of(
            [tool.function for tool in self.tools], mode, name, self.parallel_tool_calls, syntax
        )


def _whole_characters(text: str) -> str:
    """Without lone surrogates, which a client sends when it cuts a file inside an emoji."""
    return text.encode(errors="ignore").decode()


@post(router, "/v1/chat/completions", ChatBody)
async def chat_completions(service: Service, ticket: Ticket, body: ChatBody) -> Reply:
    """Answers a conversation of text, images and video."""
    call = await ticket.read(lambda: _ChatCompletion(service, body))
    with call.tools.explaining(call.params):
        return await service.answer(ticket, [call.job], call.whole, call.chunks if body.stream else None)


class _ChatCompletion:
    """One request: its job, and how the outputs are spelt."""

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self.tools = tools = body.tool_use(service.call_syntax)
        self.params = params = tools.sampling(
            body,
            service.info.default_params,
            format_constraint(body.response_format, body.structure()),
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            prediction=body.predicted_text(),
            **body.thought_limit(),
        )
        chat = service.chat(body.messages, body, tools.definitions())
        adapter = service.adapters.for_model(body.model)
        self.job = Job(chat, params, body.prompt_options(), adapter, priority=body.priority)
        self._body, self._tokenizer = body, service.info.tokenizer
        self._head = {
            "id": new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": service.name_for(body.model),
        }
        self._thoughts, self._parsers = service.info.thoughts, dict[int, AnswerParser]()

    def whole(self, outputs: Sequence[Delta]) -> Json:
        (output,) = outputs
        choices = [choice for answer in output.outputs if (choice := self._choice(answer, output))]
        for choice in choices:
            message = choice["message"] = {"role": "assistant", **choice.pop("delta")}
            message.setdefault("content", None if "tool_calls" in message else "")
            for call in message.get("tool_calls", ()):
                del call["index"]
        rest = {"choices": choices, "usage": usage([output]), **self._about_prompt(output)}
        return {**self._head, "object": "chat.completion", **rest}

    def chunks(self, _: int, new: Delta, so_far: Delta) -> bytes:
        head, options = {**self._head, "object": "chat.completion.chunk"}, self._body.stream_options
        chunks = [{**head, "choices": [c]} for answer in new.outputs if (c := self._choice(answer, new))]
        if new is so_far:  # the first
            chunks[:0] = [{**head, "choices": [_opening(answer.index)]} for answer in new.outputs]
            chunks[0] |= self._about_prompt(new)
        if options.continuous_usage_stats:
            used = usage([so_far])
            chunks = [{**chunk, "usage": used} for chunk in chunks]
        if new.finished and options.include_usage:
            chunks.append({**head, "choices": [], "usage": usage([so_far])})
        return b"".join(map(event, chunks)) + (DONE if new.finished else b"")

    def _about_prompt(self, output: RequestOutput) -> Json:
        ids = {"prompt_token_ids": output.prompt_token_ids} if self._body.return_token_ids else {}
        scores = {"prompt_logprobs": output.prompt_logprobs} if output.prompt_logprobs else {}
        return {**ids, **scores, **media_field(output)}

    def _choice(self, answer: CompletionOutput, output: RequestOutput) -> Json | None:
        """For what is new in an answer, if there is anything to tell."""
        if answer.index not in self._parsers:
            self._parsers[answer.index] = AnswerParser(
                self.tools.parser(), self._thoughts, output.prompt_token_ids
            )
        parser, scores = self._parsers[answer.index], answer_scores(answer, self.params.logprobs)
        calls_before, delta = parser.calls, dict[str, object]()
        pieces = parser.push(answer.text, is_last=answer.finished(), is_cut=answer.finish_reason != "stop")
        if thought := "".join(piece.text for piece in pieces if isinstance(piece, Thought)):
            delta["reasoning"] = delta["reasoning_content"] = thought  # clients read one name or the other
        if text := "".join(piece for piece in pieces if isinstance(piece, str)):
            delta["content"] = text
        if calls := [piece for piece in pieces if isinstance(piece, ToolCall)]:
            delta["tool_calls"] = [
                {"index": index, "id": new_id("call_"), "type": "function", "function": call._asdict()}
                for index, call in enumerate(calls, calls_before)
            ]
        if not (delta or scores or answer.finished() or (self._body.return_token_ids and answer.token_ids)):
            return None
        choice: Json = {"index": answer.index, "delta": delta, "logprobs": None, "finish_reason": None}
        if self._body.logprobs:
            entries = token_logprobs(scores, self._tokenizer, self._body.return_tokens_as_token_ids)
            choice["logprobs"] = {"content": list(entries)}
        if self._body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        if answer.finished():
            called = parser.calls and answer.finish_reason == "stop"
            choice["finish_reason"] = "tool_calls" if called else answer.finish_reason
            choice["stop_reason"] = answer.stop_reason
        return choice


def _opening(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
