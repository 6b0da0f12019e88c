"""`/v1/completions`"""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Literal

from fastapi import APIRouter

from foveal.engine.intake import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.prompt.items import naming
from foveal.prompt.layout import Room
from foveal.server.bodies import Body, BookkeepingFields, MediaFields, SamplingFields, StreamOptions
from foveal.server.constraints import ResponseFormat, format_constraint
from foveal.server.exchange import Reply, post
from foveal.server.reports import Cursor, Scores, new_id, spelling, usage
from foveal.server.service import Service, check_batch
from foveal.server.wire import DONE, Json, event, json_response

router = APIRouter()


class CompletionBody(Body, SamplingFields, BookkeepingFields):
    prompt_fields = ("prompt",)
    spellings = (("structured_outputs", "response_format"),)

    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    add_special_tokens: Literal[True] = True
    cache_salt: str | None = None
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
    if body.echo and body.logprobs is not None:
        raise RequestError(
            "echo with logprobs asks for the prompt's logprobs, which are not supported.", "echo"
        )
    params = body.sampling(
        service.default_params,
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        structured_outputs=format_constraint(body.response_format, body.structured_outputs),
    )
    params, prompts, decode = service.checked(params), body.prompts(), service.planner.tokenizer.decode
    jobs, echoes = [], []
    for index, prompt in enumerate(prompts):
        with naming(f"prompt[{index}]") if len(prompts) > 1 else nullcontext():
            salted = {**prompt, "cache_salt": body.cache_salt}
            jobs.append(Job(service.plan_prompt(salted, MediaFields(), Room(params.max_tokens)), params))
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
            "model": service.name,
        }
        self._samples = jobs[0].params.n
        self._cursors = [Cursor(body.logprobs) for _ in range(len(jobs) * self._samples)]
        self._offsets = [0] * len(self._cursors)
        self._finished: list[RequestOutput] = []

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = [
            choice for prompt, output in enumerate(outputs) for choice in self._choices(prompt, output)
        ]
        return {**self._head, "choices": choices, "usage": usage(outputs)}

    def chunks(self, prompt: int, output: RequestOutput) -> bytes:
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
        choice: Json = {
            "index": index,
            "text": self._echoes[prompt] + new.text if is_first and self._echoes else new.text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(index, new.scores),
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = new.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if is_first else None
        return choice

    def _logprobs(self, index: int, steps: Sequence[Scores]) -> Json:
        tokenizer, offsets = self._tokenizer, []
        for chosen, _ in steps:
            offsets.append(self._offsets[index])
            # A character counts at its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in tokenizer.bytes_of(chosen.token_id))
        return {
            "tokens": [spelling(chosen.token_id, tokenizer) for chosen, _ in steps],
            "token_logprobs": [chosen.logprob for chosen, _ in steps],
            "top_logprobs": [
                {spelling(token_id, tokenizer): logprob for token_id, logprob in (*likeliest, chosen)}
                for chosen, likeliest in steps
            ],
            "text_offset": offsets,
        }
