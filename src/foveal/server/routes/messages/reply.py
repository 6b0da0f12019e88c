"""Builds a message block by block. A whole reply is what its stream would have added up to."""

import json
from collections.abc import Iterator, Sequence

from foveal.engine.request import Delta
from foveal.options.sampling import SamplingParams
from foveal.parsers.answers import AnswerParser, Thought
from foveal.parsers.tool_calls import ToolCall
from foveal.server.protocol.replies import media_field, new_id
from foveal.server.protocol.tools import ToolUse
from foveal.server.protocol.wire import Json, event
from foveal.server.routes.messages.body import MessagesBody
from foveal.server.service import Service


class MessageReply:
    def __init__(self, service: Service, body: MessagesBody, params: SamplingParams, tools: ToolUse) -> None:
        self.params, self.tools, self._thoughts = params, tools, service.info.thoughts
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = service.name_for(body.model)
        self._parser: AnswerParser | None = None  # once the prompt is known
        self._blocks: list[Json] = []  # as they begin
        self._pieces: list[list[str]] = []  # of each one's text

    def whole(self, outputs: Sequence[Delta]) -> Json:
        (output,) = outputs
        *_, ending, _ = self._advance(output, output)
        content = [
            _filled(block, "".join(own)) for block, own in zip(self._blocks, self._pieces, strict=True)
        ]
        return {**self._message(output), "content": content, **ending["delta"]}

    def events(self, _: int, new: Delta, so_far: Delta) -> bytes:
        opening = [] if self._parser else [{"type": "message_start", "message": self._message(new)}]
        return b"".join(event(change, change["type"]) for change in (*opening, *self._advance(new, so_far)))

    def _message(self, output: Delta) -> Json:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {**self._head, **empty, "usage": _usage(output), **media_field(output)}

    def _advance(self, new: Delta, so_far: Delta) -> Iterator[Json]:
        (answer,) = new.outputs
        self._parser = self._parser or AnswerParser(self.tools.parser(), self._thoughts, new.prompt_token_ids)
        is_cut = answer.finish_reason != "stop"
        for piece in self._parser.push(answer.text, is_last=new.finished, is_cut=is_cut):
            if isinstance(piece, ToolCall):
                call = {"type": "tool_use", "id": new_id("toolu_"), "name": piece.name, "input": {}}
                yield from self._add(call, {"type": "input_json_delta"}, "partial_json", piece.arguments)
            elif isinstance(piece, Thought):
                thought = {"type": "thinking", "thinking": "", "signature": ""}
                yield from self._add(thought, {"type": "thinking_delta"}, "thinking", piece.text)
            elif piece:
                yield from self._add({"type": "text", "text": ""}, {"type": "text_delta"}, "text", piece)
        if new.finished:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(new, so_far), "usage": _usage(so_far)}
            yield {"type": "message_stop"}

    def _add(self, block: Json, delta: Json, field: str, text: str) -> Iterator[Json]:
        if self._blocks[-1:] != [block]:  # calls differ by their ids
            yield from self._close()
            self._blocks.append(block)
            self._pieces.append([])
            yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}
        self._pieces[-1].append(text)
        yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {**delta, field: text}}

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _ending(self, new: Delta, so_far: Delta) -> Json:
        answer, reason = new.outputs[0], "end_turn"
        if answer.finish_reason != "stop":
            is_short = len(so_far.outputs[0].token_ids) < (self.params.max_tokens or 0)
            reason = (
                "model_context_window_exceeded"
                if is_short and answer.finish_reason == "length"
                else "max_tokens"
            )
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        elif isinstance(answer.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}


def _filled(block: Json, text: str) -> Json:
    return block | ({"input": json.loads(text)} if block["type"] == "tool_use" else {block["type"]: text})


def _usage(output: Delta) -> Json:
    """Anthropic counts cached tokens apart from the other input."""
    return {
        "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.outputs[0].token_ids),
    }
