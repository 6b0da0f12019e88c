"""SGLang's `/generate`"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter
from pydantic import Field

from foveal.core.outputs import CompletionOutput, RequestOutput
from foveal.engine.aio.admission import Ticket
from foveal.engine.request import Delta, Job
from foveal.errors import RequestError, at
from foveal.options import checks
from foveal.options.pooling import PoolingParams
from foveal.options.sampling import SamplingParams
from foveal.options.unknown_fields import instead
from foveal.server.exchange import Reply, post
from foveal.server.protocol import types
from foveal.server.protocol.replies import Scored, answer_scores, array_of, media_field, prompt_scores
from foveal.server.protocol.requests import SamplingFields, name_in
from foveal.server.protocol.types import Batch
from foveal.server.protocol.unsupported import limits_other_than, sampling_options_outside
from foveal.server.protocol.wire import DONE, GrowingList, Json, event
from foveal.server.routes.sglang.prompts import PromptsBody
from foveal.server.service import Service

router = APIRouter()

_OUR_NAMES = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}


class GenerateParams(SamplingFields):
    unsupported = limits_other_than("max_new_tokens") | instead(
        "Send return_logprob beside sampling_params.", "logprobs", "prompt_logprobs"
    )

    max_new_tokens: types.NonNegative = 128
    min_new_tokens: types.NonNegative | None = None
    sampling_seed: types.Seed | None = None
    no_stop_trim: bool | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None
    spaces_between_special_tokens: bool = True  # fast tokenizers take no notice of it in SGLang either

    def ours(self, service: Service, body: "GenerateBody") -> SamplingParams:
        self._check_spellings_agree()
        sent = self.model_fields_set
        own = {ours: getattr(self, theirs) for theirs, ours in _OUR_NAMES.items() if theirs in sent}
        constraint = {ours: getattr(self, theirs) for theirs, ours in _CONSTRAINTS.items() if theirs in sent}
        own["structured_outputs"] = (
            {**(self.structure() or {}), **constraint} if constraint else self.structure()
        )
        scores_prompt, likeliest = body.logprob_start_len >= 0, body.top_logprobs_num
        shortest = 0 if scores_prompt or body.return_hidden_states else 1
        length = checks.integer("max_new_tokens", self.max_new_tokens, shortest)
        params = self.sampling(
            service.info.default_params,
            max_tokens=length or 1,
            logprobs=likeliest if body.return_logprob else None,
            prompt_logprobs=likeliest if scores_prompt else None,
            **own,
        )
        if body.return_hidden_states and params.n > 1:
            raise RequestError("return_hidden_states needs n to be 1.", "return_hidden_states")
        return params

    def _check_spellings_agree(self) -> None:
        structure = self.structure() or {}
        for theirs, ours, value in (
            *((theirs, ours, getattr(self, ours)) for theirs, ours in _OUR_NAMES.items()),
            *(
                (theirs, f"structured_outputs.{key}", structure.get(key))
                for theirs, key in _CONSTRAINTS.items()
            ),
        ):
            if value is not None and getattr(self, theirs) not in (None, value):
                raise RequestError(
                    f"{theirs} and {ours} are one option, and differ. Send one of them.", theirs
                )


class GenerateBody(PromptsBody):
    unsupported: ClassVar = {
        **sampling_options_outside("sampling_params"),
        **instead("Send logit_bias or bad_words in sampling_params.", "custom_logit_processor"),
        **instead(
            "Send return_logprob and top_logprobs_num.", "token_ids_logprob", "logprobs", "prompt_logprobs"
        ),
    }

    sampling_params: GenerateParams | Batch[GenerateParams] = Field(default_factory=GenerateParams)
    stream: bool = False
    return_logprob: bool = False
    top_logprobs_num: types.LogprobCount = 0
    return_text_in_logprobs: bool = False
    logprob_start_len: Annotated[int, Field(ge=-1)] = -1
    return_hidden_states: bool = False

    def field_behind(self, error: RequestError) -> str | None:
        is_sampling = name_in(error) in GenerateParams.model_fields
        return "sampling_params" if is_sampling else super().field_behind(error)


@post(router, "/generate", GenerateBody)
async def generate(service: Service, ticket: Ticket, body: GenerateBody) -> Reply:
    """Continues raw prompts, with a marker for each image or video. A stream repeats the text so far."""
    call = await ticket.read(lambda: _Generation(service, body))
    return await service.answer(ticket, call.jobs, call.whole, call.chunks if body.stream else None)


def _jobs(service: Service, body: GenerateBody) -> list[Job]:
    if body.text is None and body.input_ids is None:
        raise RequestError("Send either text or input_ids.", "text")
    if body.top_logprobs_num and not body.return_logprob:
        raise RequestError("top_logprobs_num needs return_logprob to be true.", "top_logprobs_num")
    if body.logprob_start_len >= 0 and not body.return_logprob:
        raise RequestError("logprob_start_len needs return_logprob to be true.", "logprob_start_len")
    states = PoolingParams(task="token_embed", dimensions=service.info.width, use_activation=False)
    wanted: dict[str, Any] = {
        "pooling": states if body.return_hidden_states else None,
        "check_length": partial(checks.integer, "logprob_start_len", body.logprob_start_len, -1),
    }
    jobs: list[Job] = []
    for job, given in zip(body.jobs(service), body.each("sampling_params"), strict=True):
        with at(job.place):
            is_shared = jobs and given is body.sampling_params  # and so checked and held once
            params = jobs[0].params if is_shared else given.ours(service, body)
        jobs.append(replace(job, params=params, answers=given.max_new_tokens > 0, **wanted))
    return jobs


class _Generation:
    """One request: its jobs, and how the outputs are spelt."""

    def __init__(self, service: Service, body: GenerateBody) -> None:
        self.jobs = jobs = _jobs(service, body)
        self._body, self._tokenizer, self._ids = body, service.info.tokenizer, body.ids()
        answers = [
            (prompt, sample)
            for prompt, job in enumerate(jobs)
            if job.params
            for sample in range(job.params.n)
        ]
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._is_list = body.is_batch or len(answers) > 1
        self._unfinished = len(jobs)
        # Each chunk repeats these. They are by their names, for each answer and for each prompt.
        self._outputs = defaultdict[int, defaultdict[str, GrowingList]](lambda: defaultdict(GrowingList))
        self._inputs: dict[int, dict[str, GrowingList]] = {}

    def whole(self, outputs: Sequence[Delta]) -> Json | list[Json]:
        results = [
            self._result(i, output, answer, self._output_lists(answer) | inputs)
            for i, (output, inputs) in enumerate(zip(outputs, map(self._input_lists, outputs), strict=True))
            for answer in output.outputs
        ]
        return results if self._is_list else results[0]

    def chunks(self, prompt: int, new: Delta, so_far: Delta) -> bytes:
        if not self._inputs.get(prompt):
            self._inputs[prompt] = {name: GrowingList(each) for name, each in self._input_lists(new).items()}
        chunks = []
        for answer in new.outputs:
            if answer.token_ids or answer.finished():
                lists = self._outputs[index := self._indices[prompt, answer.index]]
                for name, entries in self._output_lists(answer).items():
                    lists[name].extend(entries)
                whole = so_far.outputs[answer.index]
                result = self._result(prompt, so_far, whole, {**lists, **self._inputs[prompt]})
                chunks.append(event({**result, "index": index}))
        self._unfinished -= new.finished
        return b"".join(chunks if self._unfinished else [*chunks, DONE])

    def _result(
        self, prompt: int, output: Delta, answer: CompletionOutput, lists: Mapping[str, object]
    ) -> Json:
        about: Json = {
            "id": self._ids[prompt],
            "finish_reason": _finish_reason(answer),
            "prompt_tokens": len(output.prompt_token_ids),
            "completion_tokens": len(answer.token_ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if output.metrics.finished_time is not None:
            about["e2e_latency"] = output.metrics.finished_time - output.metrics.arrival_time
        about |= lists
        if output.tensors:  # the prompt's rows, and then a row for each token that the model read back
            about["hidden_states"] = list(map(array_of, output.tensors))
        return {
            "text": answer.text,
            "output_ids": about.pop("output_ids"),
            "meta_info": about,
            **media_field(output),
        }

    def _output_lists(self, answer: CompletionOutput) -> Json:
        lists: Json = {"output_ids": answer.token_ids}
        if self._body.return_logprob:
            scores = answer_scores(answer, self._body.top_logprobs_num)
            lists["output_token_logprobs"] = [self._triple(chosen) for chosen, _ in scores]
            if self._body.top_logprobs_num:
                lists["output_top_logprobs"] = [list(map(self._triple, top)) for _, top in scores]
        return lists

    def _input_lists(self, output: RequestOutput) -> Json:
        """The prompt's logprobs. As in SGLang, the token at the start has none, wherever that is."""
        if not output.prompt_logprobs:
            return {}
        start, likeliest = self._body.logprob_start_len, self._body.top_logprobs_num
        scores = prompt_scores(output, likeliest, start)
        first = [(None, i, self._text(i)) for i in output.prompt_token_ids[start : start + 1]]
        found: Json = {"input_token_logprobs": [*first, *(self._triple(chosen) for chosen, _ in scores)]}
        if likeliest:
            tops = (list(map(self._triple, top)) for _, top in scores)
            found["input_top_logprobs"] = [*(None for _ in first), *tops]
        return found

    def _triple(self, scored: Scored) -> tuple[float, int, str | None]:
        return scored.logprob, scored.token_id, self._text(scored.token_id)

    def _text(self, token_id: int) -> str | None:
        wanted = self._body.return_text_in_logprobs
        return self._tokenizer.bytes_of(token_id).decode(errors="replace") if wanted else None


def _finish_reason(answer: CompletionOutput) -> Json | None:
    if answer.finish_reason == "length" or (answer.finish_reason and not answer.token_ids):
        return {"type": "length", "length": len(answer.token_ids)}
    if answer.finish_reason == "stop":
        matched = answer.token_ids[-1] if answer.stop_reason is None else answer.stop_reason
        return {"type": "stop", "matched": matched}
    return None if answer.finish_reason is None else {"type": answer.finish_reason}
