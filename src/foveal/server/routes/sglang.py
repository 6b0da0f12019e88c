"""SGLang's `/generate`"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field

from foveal import checks
from foveal.engine.intake import Ticket
from foveal.engine.jobs import Job
from foveal.errors import RequestError
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.prompt.items import naming
from foveal.prompt.layout import Room
from foveal.sampling_params import MAX_LOGPROBS, SamplingParams
from foveal.server.bodies import Body, MediaFields, SamplingFields, name_in
from foveal.server.exchange import Reply, post
from foveal.server.reports import Cursor, Scored, media_field, new_id
from foveal.server.service import Service, check_batch
from foveal.server.wire import DONE, Json, event, json_response

router = APIRouter()

_OUR_NAMES = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}


class GenerateParams(SamplingFields):
    max_new_tokens: int = 128
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None
    spaces_between_special_tokens: bool = True  # fast tokenizers take no notice of it in SGLang either

    def ours(self, defaults: SamplingParams, logprobs: int | None) -> SamplingParams:
        sent = self.model_fields_set
        own = {ours: getattr(self, theirs) for theirs, ours in _OUR_NAMES.items() if theirs in sent}
        if constraint := {
            ours: getattr(self, theirs) for theirs, ours in _CONSTRAINTS.items() if theirs in sent
        }:
            own["structured_outputs"] = {**(self.structured_outputs or {}), **constraint}
        length = checks.integer("max_new_tokens", self.max_new_tokens, 1)
        return self.sampling(defaults, max_tokens=length, logprobs=logprobs, **own)


class GenerateBody(Body, MediaFields):
    prompt_fields = ("text", "input_ids")

    text: str | list[str] | None = None
    input_ids: list[int] | list[list[int]] | None = None
    image_data: str | list[str | list[str] | None] | None = None
    video_data: str | list[str | list[str] | None] | None = None
    modalities: list[str | None] | None = None  # the data says it too
    sampling_params: GenerateParams | list[GenerateParams] = Field(default_factory=GenerateParams)
    stream: bool = False
    rid: str | list[str] | None = None
    return_logprob: bool = False
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    logprob_start_len: Literal[-1] = -1
    return_hidden_states: Literal[False] = False
    cache_salt: str | None = None

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))

    def field_behind(self, error: RequestError) -> str | None:
        if item := re.match(r"(?:prompt\[\d+\]: )?(image|video) \d+: ", str(error)):
            return f"{item[1]}_data"
        if error.param in ("image", "video"):
            return f"{error.param}_data"
        return (
            "sampling_params"
            if name_in(error) in GenerateParams.model_fields
            else super().field_behind(error)
        )

    def each(self, name: str, count: int) -> list[Any]:
        """A field's value for each prompt: in a batch, a list has one entry a prompt."""
        value = getattr(self, name)
        if not (isinstance(value, list) and (self.is_batch or name in ("sampling_params", "rid"))):
            return [value] * count
        if len(value) != count:
            raise RequestError(f"{name} has {len(value)} entries for {count} prompts.", name)
        return value


@post(router, "/generate", GenerateBody)
async def generate(service: Service, ticket: Ticket, body: GenerateBody) -> Reply:
    """Continues raw prompts, with a marker for each image or video. A stream repeats the text so far."""
    jobs = await ticket.run(lambda: _plan(service, body))
    reply, request_id = _Reply(service, body, jobs), new_id("")
    if body.stream:
        return service.stream(ticket, jobs, request_id, reply.chunks)
    outputs = await service.finish(ticket, jobs, request_id)
    return await ticket.run(lambda: json_response(reply.whole(outputs)))


def _plan(service: Service, body: GenerateBody) -> list[Job]:
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("Send either text or input_ids.", "text")
    if checks.integer("top_logprobs_num", body.top_logprobs_num, 0, MAX_LOGPROBS) and not body.return_logprob:
        raise RequestError("top_logprobs_num needs return_logprob to be true.", "top_logprobs_num")
    field, key = ("input_ids", "prompt_token_ids") if body.text is None else ("text", "prompt")
    count = len(getattr(body, field)) if body.is_batch else 1
    check_batch(count, field)
    columns = [body.each(name, count) for name in (field, "image_data", "video_data", "sampling_params")]
    jobs = []
    for index, (prompt, images, videos, given) in enumerate(zip(*columns, strict=True)):
        with naming(f"prompt[{index}]") if body.is_batch else nullcontext():
            logprobs = body.top_logprobs_num if body.return_logprob else None
            params = service.checked(given.ours(service.default_params, logprobs))
            media = {"image": images or None, "video": videos or None}
            fields = {key: prompt, "multi_modal_data": media, "cache_salt": body.cache_salt}
            room = Room(params.max_tokens, body.drop_oldest_media)
            jobs.append(Job(service.plan_prompt(fields, body, room), params))
    return jobs


class _Reply:
    def __init__(self, service: Service, body: GenerateBody, jobs: Sequence[Job]) -> None:
        self._body, self._tokenizer = body, service.planner.tokenizer
        self._ids = [rid or new_id("") for rid in body.each("rid", len(jobs))]
        answers = [(prompt, sample) for prompt, job in enumerate(jobs) for sample in range(job.params.n)]
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._is_list = body.is_batch or len(answers) > 1
        self._cursors = [Cursor(None) for _ in answers]
        self._unfinished = len(jobs)

    def whole(self, outputs: Sequence[RequestOutput]) -> Json | list[Json]:
        results = [
            self._result(i, output, answer) for i, output in enumerate(outputs) for answer in output.outputs
        ]
        return results if self._is_list else results[0]

    def chunks(self, prompt: int, output: RequestOutput) -> bytes:
        chunks = []
        for answer in output.outputs:
            if self._cursors[index := self._indices[prompt, answer.index]].advance(answer):
                chunks.append({**self._result(prompt, output, answer), "index": index})
        self._unfinished -= output.finished
        return b"".join(map(event, chunks)) + (b"" if self._unfinished else DONE)

    def _result(self, prompt: int, output: RequestOutput, answer: CompletionOutput) -> Json:
        about: Json = {
            "id": self._ids[prompt],
            "finish_reason": _finish_reason(answer),
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": len(answer.token_ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if output.metrics.finished_time is not None:
            about["e2e_latency"] = output.metrics.finished_time - output.metrics.arrival_time
        if self._body.return_logprob and (all_of := Cursor(self._body.top_logprobs_num).advance(answer)):
            about["output_token_logprobs"] = [self._triple(chosen) for chosen, _ in all_of.scores]
            if self._body.top_logprobs_num:
                about["output_top_logprobs"] = [list(map(self._triple, top)) for _, top in all_of.scores]
        return {
            "text": answer.text,
            "output_ids": answer.token_ids,
            "meta_info": about,
            **media_field(output),
        }

    def _triple(self, scored: Scored) -> tuple[float, int, str | None]:
        text = self._tokenizer.bytes_of(scored.token_id).decode(errors="replace")
        return scored.logprob, scored.token_id, text if self._body.return_text_in_logprobs else None


def _finish_reason(answer: CompletionOutput) -> Json | None:
    if answer.finish_reason == "length":
        return {"type": "length", "length": len(answer.token_ids)}
    if answer.finish_reason == "stop":
        matched = answer.token_ids[-1] if answer.stop_reason is None else answer.stop_reason
        return {"type": "stop", "matched": matched}
    return None if answer.finish_reason is None else {"type": answer.finish_reason}
