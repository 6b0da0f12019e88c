"""`/v1/completions`"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter

from foveal.core.outputs import CompletionOutput, RequestOutput
from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.errors import places_in
from foveal.options.unknown_fields import instead
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import Scores, answer_scores, new_id, prompt_scores, spelling, usage
from foveal.server.protocol.requests import (
    Body,
    BookkeepingFields,
    PromptFields,
    SamplingFields,
    StreamOptions,
)
from foveal.server.protocol.tools import ResponseFormat, format_constraint
from foveal.server.protocol.types import Batch
from foveal.server.protocol.unsupported import OF_A_RAW_PROMPT, limits_other_than
from foveal.server.protocol.wire import DONE, Json, event
from foveal.server.service import Service, check_batch

router = APIRouter()


class CompletionBody(Body, SamplingFields, PromptFields, BookkeepingFields):
    prompt_fields = ("prompt",)
    spellings = (("structured_outputs", "response_format"),)
    unsupported: ClassVar = {
        **OF_A_RAW_PROMPT,
        **limits_other_than("max_tokens"),
        **instead("Write the model's own fill-in-the-middle tokens in prompt.", "suffix"),
        **instead("Send their number as logprobs.", "top_logprobs"),
    }

    prompt: str | Batch[str] | types.TokenIds | Batch[types.TokenIds]
    max_tokens: types.NonNegative = 16
    logprobs: types.LogprobCount | None = None
    prompt_logprobs: types.LogprobCount | None = None
    echo: bool = False
    best_of: Annotated[Literal[1], types.exactly(int)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def prompts(self) -> list[Json]:
        given = self.prompt
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        each: Sequence[object] = [given] if is_one else given
        check_batch(len(each), "prompt")
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in each]


@post(router, "/v1/completions", CompletionBody)
async def completions(service: Service, ticket: Ticket, body: CompletionBody) -> Reply:
    """Continues one text or several, in which control tokens are meant as written."""
    call = await ticket.read(lambda: _Completion(service, body))
    return await service.answer(ticket, call.jobs, call.whole, call.chunks if body.stream else None)


class _Completion:
    """One request: its jobs, and how the outputs are spelt."""

    def __init__(self, service: Service, body: CompletionBody) -> None:
        self._answers = not (body.echo and body.max_tokens == 0)
        counts = body.prompt_logprobs, body.logprobs if body.echo else None
        params = body.sampling(
            service.info.default_params,
            max_tokens=body.max_tokens if self._answers else 1,
            logprobs=body.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
            structured_outputs=format_constraint(body.response_format, body.structure()),
        )
        self._prompts, options = body.prompts(), body.prompt_options()
        adapter, places = service.adapters.for_model(body.model), places_in("prompt", len(self._prompts))
        self.jobs = [
            Job(prompt, params, options, adapter, place, answers=self._answers, priority=body.priority)
            for prompt, place in zip(self._prompts, places, strict=True)
        ]
        self._body, self._tokenizer, self._samples = body, service.info.tokenizer, params.n
        self._head = {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.name_for(body.model),
        }
        self._offsets: dict[int, int] = {}  # of each choice that has begun: the characters so far
        self._echoes: dict[int, str] = {}  # by prompt, as its n choices share the text
        self._finished: list[RequestOutput] = []

    def whole(self, outputs: Sequence[Delta]) -> Json:
        choices = [
            choice for prompt, output in enumerate(outputs) for choice in self._choices(prompt, output)
        ]
        return {**self._head, "choices": choices, "usage": usage(outputs)}

    def chunks(self, prompt: int, new: Delta, so_far: Delta) -> bytes:
        options = self._body.stream_options
        used = {"usage": usage([so_far])} if options.continuous_usage_stats else {}
        chunks = [{**self._head, "choices": [choice], **used} for choice in self._choices(prompt, new)]
        self._finished += [so_far] if new.finished else []
        is_last = len(self._finished) == len(self.jobs)
        if is_last and options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": usage(self._finished)})
        return b"".join(map(event, chunks)) + (DONE if is_last else b"")

    def _choices(self, prompt: int, output: Delta) -> list[Json]:
        return [
            self._choice(prompt, output, each) for each in output.outputs if each.token_ids or each.finished()
        ]

    def _choice(self, prompt: int, output: RequestOutput, answer: CompletionOutput) -> Json:
        index, echo = prompt * self._samples + answer.index, None
        is_first = index not in self._offsets
        self._offsets.setdefault(index, 0)
        if is_first and self._body.echo:
            echo = self._echo(prompt, output)
        choice: Json = {
            "index": index,
            "text": (echo or "") + answer.text,
            "logprobs": self._logprobs(index, output, echo, answer_scores(answer, self._body.logprobs)),
            "finish_reason": answer.finish_reason if self._answers else "length",
            "stop_reason": answer.stop_reason,
        }
        if is_first and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = _likeliest(output, self._body.prompt_logprobs)
        if self._body.return_token_ids:
            choice["token_ids"] = answer.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if is_first else None
        return choice

    def _echo(self, prompt: int, output: RequestOutput) -> str:
        if prompt not in self._echoes:
            whole = None if self._body.truncate_prompt_tokens else self._prompts[prompt].get("prompt")
            self._echoes[prompt] = whole or self._tokenizer.decode(
                output.prompt_token_ids, skip_control=False
            )
        return self._echoes[prompt]

    def _logprobs(
        self, index: int, output: RequestOutput, echo: str | None, scores: Sequence[Scores]
    ) -> Json | None:
        if self._body.logprobs is None:
            return None
        spelt = partial(spelling, tokenizer=self._tokenizer, as_id=self._body.return_tokens_as_token_ids)
        offsets = []
        ids, steps = [chosen.token_id for chosen, _ in scores], list[Scores | None](scores)
        if echo is not None:
            ids[:0] = output.prompt_token_ids
            steps[:0] = [None, *prompt_scores(output, self._body.logprobs)]
            # Counted back from the echo's end, since it lacks any tokens that the tokenizer put first.
            self._offsets[index] = len(echo) - sum(map(self._characters, output.prompt_token_ids))
        for token_id in ids:
            offsets.append(max(0, self._offsets[index]))
            self._offsets[index] += self._characters(token_id)
        return {
            "tokens": list(map(spelt, ids)),
            "token_logprobs": [step and step.chosen.logprob for step in steps],
            "top_logprobs": [
                step and {spelt(i): logprob for i, logprob in (*step.likeliest, step.chosen)}
                for step in steps
            ],
            "text_offset": offsets,
        }

    def _characters(self, token_id: int) -> int:
        """A character counts at its first byte."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.bytes_of(token_id))


def _likeliest(output: RequestOutput, count: int) -> list[object]:
    """The prompt's logprobs, less those that only the echo asked for."""
    return [
        row and {i: entry for i, entry in row.items() if i == token_id or entry.rank <= count}
        for token_id, row in zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True)
    ]
