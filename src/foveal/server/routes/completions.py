"""`/v1/completions`"""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter

from foveal import checks
from foveal.engine.admission import Ticket
from foveal.engine.jobs import Job
from foveal.errors import naming
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.prompt.layout import Room
from foveal.sampling_params import MAX_LOGPROBS
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import Cursor, Scores, is_early, new_id, prompt_scores, spelling, usage
from foveal.server.protocol.requests import (
    Body,
    BookkeepingFields,
    MediaFields,
    SamplingFields,
    StreamOptions,
)
from foveal.server.protocol.tools import ResponseFormat, format_constraint
from foveal.server.protocol.types import Batch
from foveal.server.protocol.wire import DONE, Json, event, json_response
from foveal.server.service import Service, check_batch, job_with_answer

router = APIRouter()


class CompletionBody(Body, SamplingFields, BookkeepingFields):
    prompt_fields = ("prompt",)
    spellings = (("structured_outputs", "response_format"),)

    prompt: str | Batch[str] | types.TokenIds | Batch[types.TokenIds]
    max_tokens: types.NonNegative = 16
    logprobs: types.LogprobCount | None = None
    prompt_logprobs: types.LogprobCount | None = None
    echo: bool = False
    best_of: Annotated[Literal[1], types.exactly(int)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    add_special_tokens: Annotated[Literal[True], types.exactly(bool)] = True
    cache_salt: types.Salt | None = None
    return_token_ids: bool = False

    def prompts(self) -> list[Json]:
        given = self.prompt
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        each: Sequence[object] = [given] if is_one else given
        check_batch(len(each), "prompt")
        return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in each]


@post(router, "/v1/completions", CompletionBody)
async def completions(service: Service, ticket: Ticket, body: CompletionBody) -> Reply:
    """Continues one text or several, in which control tokens are meant as written."""
    jobs, echoes = await ticket.run(lambda: _plan(service, body))
    reply = _Reply(service, body, jobs, echoes)
    if body.stream:
        return service.stream(ticket, jobs, reply.id, reply.chunks)
    outputs = await service.finish(ticket, jobs, reply.id)
    return await ticket.run(lambda: json_response(reply.whole(outputs)))


def _plan(service: Service, body: CompletionBody) -> tuple[list[Job], list[str]]:
    answers = not (body.echo and body.max_tokens == 0)
    wanted = {"prompt_logprobs": body.prompt_logprobs, "logprobs": body.logprobs if body.echo else None}
    counts = [checks.integer(name, n, 0, MAX_LOGPROBS) for name, n in wanted.items() if n is not None]
    params = body.sampling(
        service.default_params,
        max_tokens=body.max_tokens if answers else 1,
        logprobs=body.logprobs,
        prompt_logprobs=max(counts, default=None),
        structured_outputs=format_constraint(body.response_format, body.structured_outputs),
    )
    params, adapter = service.checked(params, answers=answers), service.adapters.for_model(body.model)
    prompts, decode = body.prompts(), service.planner.tokenizer.decode
    jobs, echoes = [], []
    for index, prompt in enumerate(prompts):
        with naming("prompt", index, among=len(prompts)):
            salted = {**prompt, "cache_salt": body.cache_salt}
            planned = service.plan_prompt(salted, MediaFields(), Room(params.max_tokens))
        jobs.append(job_with_answer(planned, params, adapter))
        if body.echo:
            echoes.append(
                prompt.get("prompt") or decode(prompt.get("prompt_token_ids", ()), skip_control=False)
            )
    return jobs, echoes


class _Reply:
    def __init__(self, service: Service, body: CompletionBody, jobs: list[Job], echoes: list[str]) -> None:
        self.id = new_id("cmpl-")
        self._body, self._tokenizer, self._echoes = body, service.planner.tokenizer, echoes
        self._head = {
            "id": self.id,
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.name_for(body.model),
        }
        self._params, self._samples = jobs[0].params, jobs[0].params.n
        self._cursors = [Cursor(body.logprobs) for _ in range(len(jobs) * self._samples)]
        self._offsets = [0] * len(self._cursors)
        self._finished: list[RequestOutput] = []

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = [
            choice for prompt, output in enumerate(outputs) for choice in self._choices(prompt, output)
        ]
        return {**self._head, "choices": choices, "usage": usage(outputs)}

    def chunks(self, prompt: int, output: RequestOutput) -> bytes:
        if is_early(output, self._params):
            return b""
        options = self._body.stream_options
        so_far = {"usage": usage([output])} if options.continuous_usage_stats else {}
        chunks = [{**self._head, "choices": [choice], **so_far} for choice in self._choices(prompt, output)]
        self._finished += [output] if output.finished else []
        is_last = len(self._finished) * self._samples == len(self._cursors)
        if is_last and options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": usage(self._finished)})
        return b"".join(map(event, chunks)) + (DONE if is_last else b"")

    def _choices(self, prompt: int, output: RequestOutput) -> list[Json]:
        return [choice for answer in output.outputs if (choice := self._choice(prompt, output, answer))]

    def _choice(self, prompt: int, output: RequestOutput, answer: CompletionOutput) -> Json | None:
        index = prompt * self._samples + answer.index
        is_first = not self._cursors[index].tokens
        if (new := self._cursors[index].advance(answer)) is None:
            return None
        echo = self._echoes[prompt] if is_first and self._echoes else None
        choice: Json = {
            "index": index,
            "text": (echo or "") + new.text,
            "logprobs": self._logprobs(index, output, echo, new.scores),
            "finish_reason": answer.finish_reason if self._params.max_tokens else "length",
            "stop_reason": answer.stop_reason,
        }
        if is_first and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = _likeliest(output, self._body.prompt_logprobs)
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if is_first else None
        return choice

    def _logprobs(
        self, index: int, output: RequestOutput, echo: str | None, scores: Sequence[Scores]
    ) -> Json | None:
        if self._body.logprobs is None:
            return None
        tokenizer, offsets = self._tokenizer, []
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
            "tokens": [spelling(token_id, tokenizer) for token_id in ids],
            "token_logprobs": [step and step.chosen.logprob for step in steps],
            "top_logprobs": [
                step and {spelling(i, tokenizer): logprob for i, logprob in (*step.likeliest, step.chosen)}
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
