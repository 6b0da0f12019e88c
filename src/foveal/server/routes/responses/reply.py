"""Builds a response item by item. A whole reply is the last event of the stream that it would have been."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing

from foveal.core.outputs import RequestOutput
from foveal.engine.request import Delta
from foveal.options.sampling import SamplingParams
from foveal.parsers.answers import AnswerParser, Thought
from foveal.parsers.thoughts import Thoughts
from foveal.parsers.tool_calls import ToolCall
from foveal.server.protocol.replies import answer_scores, media_field, new_id, token_logprobs
from foveal.server.protocol.tools import ToolUse
from foveal.server.protocol.wire import Events, Json, describe, event
from foveal.server.routes.responses.body import ResponseBody
from foveal.server.routes.responses.tools import ProvidersTool, Toolbox
from foveal.server.service import Service

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "truncation"}
_ECHOED_AS_SENT = {"text", "tool_choice", "user"}


class ResponseReply:
    def __init__(
        self, service: Service, body: ResponseBody, params: SamplingParams, tools: ToolUse, toolbox: Toolbox
    ) -> None:
        self._tokenizer, self._toolbox = service.info.tokenizer, toolbox
        self.params, self.tools, self._thoughts = params, tools, service.info.thoughts
        self._parser: AnswerParser | None = None  # once the prompt is known
        self._events_sent = 0
        self._items: list[Json] = []
        self._open_part: Json | None = None  # of the last item, while text is being added to it
        self._unsent_logprobs: list[Json] = []  # of tokens whose text is held back
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name_for(body.model),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **body.model_dump(include=_ECHOED),
            **body.model_dump(include=_ECHOED_AS_SENT, by_alias=True, exclude_none=True),
            "tools": [
                t.model_dump(exclude_none=True) for t in body.tools if not isinstance(t, ProvidersTool)
            ],
        }

    def whole(self, outputs: Sequence[Delta]) -> Json:
        (output,) = outputs
        *_, last = self._advance(output, output)
        return {**last["response"], **media_field(output)}

    def events(self, _: int, new: Delta, so_far: Delta) -> bytes:
        opening = b"" if self._events_sent else b"".join(map(self._spelt, self._begin(new)))
        return opening + b"".join(map(self._spelt, self._advance(new, so_far)))

    async def telling_failure(self, events: Events) -> Events:
        async with aclosing(events):
            try:
                async for data in events:
                    yield data
            except Exception as error:
                if not self._events_sent:
                    raise
                self._response["error"] = _failure(error)
                yield self._spelt(self._state("failed"))

    def _spelt(self, change: Json) -> bytes:
        self._events_sent += 1
        return event({**change, "sequence_number": self._events_sent - 1}, change["type"])

    def _begin(self, output: RequestOutput) -> Iterator[Json]:
        self._response |= media_field(output)
        yield {"type": "response.created", "response": self._response, **media_field(output)}
        yield self._state("in_progress")

    def _advance(self, new: Delta, so_far: Delta) -> Iterator[Json]:
        """Each event must be spelt before the next is asked for, since they share the items."""
        (answer,) = new.outputs
        self._unsent_logprobs += token_logprobs(answer_scores(answer, self.params.logprobs), self._tokenizer)
        self._parser = self._parser or AnswerParser(self.tools.parser(), self._thoughts, new.prompt_token_ids)
        for piece in self._parser.push(
            answer.text, is_last=new.finished, is_cut=answer.finish_reason != "stop"
        ):
            if isinstance(piece, ToolCall):
                yield from self._add_call(piece)
            else:
                yield from (
                    self._add_thought(piece.text) if isinstance(piece, Thought) else self._add_text(piece)
                )
        if not new.finished:
            return
        if not self._items or (self._open_part and self._unsent_logprobs and not self._is_thinking):
            yield from self._add_text("")
        status = "completed" if answer.finish_reason == "stop" else "incomplete"
        yield from self._close_message(status)
        if status == "incomplete":
            reason = "max_output_tokens" if answer.finish_reason == "length" else answer.finish_reason
            self._response["incomplete_details"] = {"reason": reason}
        self._response["usage"] = _usage(so_far, self._thoughts)
        yield self._state(status)

    @property
    def _is_thinking(self) -> bool:
        return self._open_part is not None and self._open_part["type"] == "reasoning_text"

    def _add_thought(self, text: str) -> Iterator[Json]:
        if not self._is_thinking:
            yield from self._close_message("completed")
        if self._open_part is None:
            yield self._add_item({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []})
            self._open_part = {"type": "reasoning_text", "text": ""}
            self._items[-1]["content"].append(self._open_part)
            yield self._in_item("content_part.added", content_index=0, part=self._open_part)
        self._open_part["text"] += text
        yield self._in_item("reasoning_text.delta", content_index=0, delta=text)

    def _add_text(self, text: str) -> Iterator[Json]:
        if self._is_thinking:
            yield from self._close_message("completed")
        if self._open_part is None:
            yield self._add_item(
                {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
            )
            self._open_part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._items[-1]["content"].append(self._open_part)
            yield self._in_item("content_part.added", content_index=0, part=self._open_part)
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._open_part["text"] += text
        self._open_part["logprobs"] += logprobs
        yield self._in_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _close_message(self, status: str) -> Iterator[Json]:
        if (part := self._open_part) is not None:
            self._open_part = None
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._in_item(f"{part['type']}.done", content_index=0, **whole)
            yield self._in_item("content_part.done", content_index=0, part=part)
            yield self._close_item(status)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close_message("completed")
        item = self._toolbox.item_for(call)
        field, prefix = ("arguments", "fc_") if item["type"] == "function_call" else ("input", "ctc_")
        yield self._add_item({**item, "id": new_id(prefix), "call_id": new_id("call_"), field: ""})
        text = self._items[-1][field] = item[field]
        yield self._in_item(f"{item['type']}_{field}.delta", delta=text)
        yield self._in_item(f"{item['type']}_{field}.done", **{"name": item["name"], field: text})
        yield self._close_item("completed")

    def _add_item(self, item: Json) -> Json:
        self._items.append({**item, "status": "in_progress"})
        return self._of_item("added")

    def _close_item(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._of_item("done")

    def _of_item(self, change: str) -> Json:
        index = len(self._items) - 1
        return {"type": f"response.output_item.{change}", "output_index": index, "item": self._items[index]}

    def _in_item(self, change: str, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{change}", **place, **fields}

    def _state(self, status: str) -> Json:
        self._response["status"] = status
        return {"type": f"response.{status}", "response": self._response}


def failed_event(first: bytes, latest: bytes, error: Exception) -> bytes:
    """Ends a stream that another process began, given the first and the latest piece that it sent."""
    created = json.loads(first.partition(b"\ndata: ")[2].partition(b"\n")[0])
    number = json.loads(latest.rpartition(b"\ndata: ")[2])["sequence_number"] + 1
    response = {**created["response"], "status": "failed", "error": _failure(error)}
    return event(
        {"type": "response.failed", "response": response, "sequence_number": number}, "response.failed"
    )


def _failure(error: Exception) -> Json:
    return {"code": "server_error", "message": describe(error)["message"]}


def _usage(output: RequestOutput, thoughts: Thoughts | None) -> Json:
    thought = thoughts.count(output.prompt_token_ids, output.outputs[0].token_ids) if thoughts else 0
    read, written = len(output.prompt_token_ids), len(output.outputs[0].token_ids)
    return {
        "input_tokens": read,
        # The second counts writes that are charged for.
        "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
