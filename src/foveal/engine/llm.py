"""The blocking engine, which runs on its caller's thread."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, Self, TypeAlias, TypeVar

import torch
from tqdm.auto import tqdm

from foveal.engine.base import BaseLLM
from foveal.engine.jobs import (
    Job,
    Plan,
    chat_plan,
    generation_job,
    is_conversation,
    pooling_job,
    pooling_plan,
    raw_plan,
)
from foveal.engine.request import Request
from foveal.errors import FovealError, Place, RequestError, naming
from foveal.lora.request import LoRARequest
from foveal.outputs import EmbeddingRequestOutput, PoolingRequestOutput, RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompt.chat_template import ChatOptions
from foveal.sampling_params import SamplingParams

PromptInput: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_PoolingInputs: TypeAlias = PromptInput | Sequence[PromptInput | Conversation]
_PoolingParams: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
_Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None
_Output = TypeVar("_Output")


class LLM(BaseLLM):
    """A loaded model. `model` is a hub name or a folder; docs/python-api.md lists the options."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._lock = threading.RLock()
        self._request_ids = count()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Continues raw prompts, in which control tokens and media markers are meant as written."""
        plans = [raw_plan(prompt, mm_processor_kwargs, drop_oldest_media) for prompt in _listed(prompts)]
        return self._generate(plans, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. Whatever the messages say stays text."""
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = messages if is_many else [messages]
        plans = [chat_plan(turns, chat, mm_processor_kwargs, drop_oldest_media) for turns in conversations]
        return self._generate(plans, sampling_params, lora_request, use_tqdm)

    def encode(
        self,
        prompts: _PoolingInputs,
        pooling_params: _PoolingParams = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> list[PoolingRequestOutput]:
        """Gives every token's hidden state, or what `pooling_task` makes of them. Takes conversations too."""
        jobs = self._pooling_jobs(
            prompts, pooling_params, pooling_task, lora_request, mm_processor_kwargs, add_generation_prompt
        )
        return self._collect(jobs, use_tqdm, PoolingRequestOutput._of)

    def embed(
        self,
        prompts: _PoolingInputs,
        *,
        pooling_params: _PoolingParams = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = False,
    ) -> list[EmbeddingRequestOutput]:
        """Gives one vector for each prompt or conversation."""
        jobs = self._pooling_jobs(
            prompts, pooling_params, "embed", lora_request, mm_processor_kwargs, add_generation_prompt
        )
        return self._collect(jobs, use_tqdm, EmbeddingRequestOutput._of)

    def image_embeds(
        self,
        image: object,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Encodes an image. The result can stand for it in any prompt that has the same options."""
        engine = self._engine
        prompt = {"multi_modal_data": {"image": [image]}}
        job = pooling_job(engine, raw_plan(prompt, mm_processor_kwargs), None, "token_embed", lora_request)
        prepared = engine.planner.prepare(job.planned)
        with self._lock:
            rows = [engine.core.executor.encode(span.unit).flatten(1) for span in prepared.prompt.spans]
        return {
            "image_embeds": torch.cat(rows).float().cpu(),
            "image_size": torch.tensor(prepared.media[0].source_size),
        }

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.core.scheduler.pages.forget()
        return True

    def reset_mm_cache(self) -> None:
        with self._lock:
            self._engine.forget_media()

    def close(self) -> None:
        """Releases the weights and the caches, and ends any ranks. So does collection."""
        with self._lock:
            if self._parts:
                self._parts.core.executor.close()
            self._parts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self, plans: Sequence[Plan], params: _Params, adapters: _Adapters, use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        make = partial(generation_job, self._engine)
        return self._collect(
            _jobs(make, plans, "sampling_params", params, adapters), use_tqdm, lambda output: output
        )

    def _pooling_jobs(
        self,
        prompts: object,
        params: _PoolingParams,
        task: str | None,
        adapters: _Adapters,
        media: object,
        add_generation_prompt: bool,
    ) -> list[Job]:
        def make(plan: Plan, own: object, adapter: object) -> Job:
            return pooling_job(self._engine, plan, own, task, adapter)

        listed = [prompts] if is_conversation(prompts) else _listed(prompts)
        plans = [pooling_plan(prompt, add_generation_prompt, media) for prompt in listed]
        return _jobs(make, plans, "pooling_params", params, adapters)

    def _collect(
        self,
        jobs: Sequence[Job],
        use_tqdm: bool | Callable[..., Any],
        present: Callable[[RequestOutput], _Output],
    ) -> list[_Output]:
        outputs: dict[int, _Output] = {}
        errors: dict[int, FovealError] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        # With disable=None, the bar shows on a terminal only.
        bar = make_bar(total=len(jobs), desc="Prompts", leave=False, disable=None if use_tqdm else True)
        with closing(bar), closing(self._run(jobs)) as events:
            for index, event in events:
                if isinstance(event, FovealError):
                    errors[index] = event
                elif event.finished:
                    outputs[index] = present(event.output())
                else:
                    continue
                bar.update()
        if not errors:
            return [outputs[index] for index in range(len(jobs))]
        first = errors[min(errors)]
        first.results = [errors.get(index) or outputs[index] for index in range(len(jobs))]
        if len(jobs) > 1:
            first.path = (Place("prompts", min(errors)), *first.path)
            first.args = (f"{first.args[0]} ({len(outputs)} others finished: see .results)",)
        raise first

    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Request | FovealError], None, None]:
        """Yields a job's index whenever it moves. Closing this aborts whatever is left."""
        with self._lock:
            planner, core = self._engine.planner, self._engine.core
            pending, arrival_time = deque(enumerate(jobs)), time.time()
            indices: dict[Request, int] = {}
            try:
                while pending or indices:
                    # Pixels are decoded only once the scheduler could use them, so memory stays flat.
                    while pending and core.scheduler.has_capacity:
                        index, (planned, params) = pending.popleft()
                        try:
                            prepared = planner.prepare(planned)
                        except FovealError as error:
                            yield index, error
                        else:
                            indices[
                                core.add(str(next(self._request_ids)), prepared, params, arrival_time)
                            ] = index
                    for request in core.step():
                        yield (
                            indices.pop(request) if request.finished else indices[request],
                            request.error or request,
                        )
            finally:
                for request in indices:
                    core.abort(request)


def _listed(prompts: object) -> Sequence[object]:
    return prompts if isinstance(prompts, list | tuple) else [prompts]


def _jobs(
    make: Callable[[Plan, object, object], Job],
    plans: Sequence[Plan],
    params_name: str,
    params: object,
    adapters: object,
) -> list[Job]:
    """Every prompt is checked before any runs, so a refusal wastes no work."""

    def for_each(name: str, value: object) -> Sequence[object]:
        each = value if isinstance(value, list | tuple) else [value] * len(plans)
        if len(each) != len(plans):
            raise RequestError(f"{name} has {len(each)} entries for {len(plans)} prompts.", name)
        return each

    jobs: list[Job] = []
    for arguments in zip(
        plans, for_each(params_name, params), for_each("lora_request", adapters), strict=True
    ):
        with naming("prompts", len(jobs), among=len(plans)):
            jobs.append(make(*arguments))
    return jobs
