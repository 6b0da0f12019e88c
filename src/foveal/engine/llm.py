"""The blocking engine, which runs on its caller's thread."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from itertools import count
from typing import Any, Self, TypeAlias

from tqdm.auto import tqdm

from foveal.engine.base import BaseLLM, refuse_adapters
from foveal.engine.request import Request
from foveal.errors import FovealError, RequestError
from foveal.outputs import RequestOutput
from foveal.prompt.items import MediaOptions, naming
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned
from foveal.prompt.template import ChatOptions
from foveal.sampling_params import SamplingParams

PromptInput: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_Job: TypeAlias = tuple[Planned, SamplingParams]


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
        lora_request: object = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Continues raw prompts, in which control tokens and media markers are meant as written."""
        refuse_adapters(lora_request)
        planner = self._engine.planner
        media = MediaOptions.checked(planner.processor, mm_processor_kwargs)
        jobs = self._plan(
            prompts if isinstance(prompts, list | tuple) else [prompts],
            sampling_params,
            lambda prompt, max_tokens: planner.plan_prompt(
                prompt, media, Room(max_tokens, drop_oldest_media)
            ),
        )
        return self._collect(jobs, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: object = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. Whatever the messages say stays text."""
        refuse_adapters(lora_request)
        planner = self._engine.planner
        media = MediaOptions.checked(planner.processor, mm_processor_kwargs)
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        jobs = self._plan(
            messages if is_many else [messages],
            sampling_params,
            lambda turns, max_tokens: planner.plan_chat(
                turns, chat, media, Room(max_tokens, drop_oldest_media)
            ),
        )
        return self._collect(jobs, use_tqdm)

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            self._engine.core.scheduler.pages.forget()
        return True

    def reset_mm_cache(self) -> None:
        with self._lock:
            self._engine.forget_media()

    def close(self) -> None:
        """Releases the weights and the caches. So does collection."""
        with self._lock:
            self._parts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan(
        self, inputs: Sequence[object], params: _Params, plan: Callable[[object, int | None], Planned]
    ) -> list[_Job]:
        """Every prompt is checked before any runs, so a refusal wastes no work."""
        each = params if isinstance(params, list | tuple) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError(
                f"There are {len(each)} sampling_params for {len(inputs)} prompts.", "sampling_params"
            )
        jobs = []
        for index, (prompt, given) in enumerate(zip(inputs, each, strict=True)):
            with naming(f"prompts[{index}]") if len(inputs) > 1 else nullcontext():
                checked = self._engine.checked(given)
                jobs.append((plan(prompt, checked.max_tokens), checked))
        return jobs

    def _collect(self, jobs: Sequence[_Job], use_tqdm: bool | Callable[..., Any]) -> list[RequestOutput]:
        outputs: dict[int, RequestOutput] = {}
        errors: dict[int, FovealError] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        # With disable=None, the bar shows on a terminal only.
        bar = make_bar(total=len(jobs), desc="Prompts", leave=False, disable=None if use_tqdm else True)
        with closing(bar), closing(self._run(jobs)) as events:
            for index, event in events:
                if isinstance(event, FovealError):
                    errors[index] = event
                elif event.finished:
                    outputs[index] = event.output()
                else:
                    continue
                bar.update()
        if not errors:
            return [outputs[index] for index in range(len(jobs))]
        first = errors[min(errors)]
        first.results = [errors.get(index) or outputs[index] for index in range(len(jobs))]
        if len(jobs) > 1:
            first.args = (f"prompts[{min(errors)}]: {first} ({len(outputs)} others finished: see .results)",)
        raise first

    def _run(self, jobs: Sequence[_Job]) -> Generator[tuple[int, Request | FovealError], None, None]:
        """Yields a job's index whenever it moves. Closing this aborts whatever is left."""
        with self._lock:
            planner, core = self._engine.planner, self._engine.core
            pending, arrival_time = deque(enumerate(jobs)), time.time()
            indices: dict[Request, int] = {}
            try:
                while pending or indices:
                    # Pixels are decoded only once the scheduler could use them, so memory stays flat.
                    while pending and core.scheduler.has_appetite:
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
