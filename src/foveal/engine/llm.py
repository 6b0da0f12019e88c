"""The engine's blocking face, which runs on its caller's thread."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, Self, TypeAlias, TypeVar

import torch

from foveal.core.lora import LoRARequest
from foveal.core.outputs import (
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    WatchOutput,
)
from foveal.engine.engine import Engine
from foveal.engine.interrupts import critical_section
from foveal.engine.preprocessing import preprocess_next
from foveal.engine.public_tokenizer import PublicTokenizer
from foveal.engine.request import Delta, Job, Request
from foveal.engine.scoring import Scoring, scored
from foveal.errors import FovealError, RequestError, places_in
from foveal.live.watch import Watch, watch_output
from foveal.options.engine import EngineConfig
from foveal.options.pooling import PoolingParams
from foveal.options.sampling import SamplingParams
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.inputs import Chat, PromptOptions
from foveal.prompt.retrieval import pairs_of
from foveal.utils.progress import progress

PromptInput: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
_PoolingInputs: TypeAlias = PromptInput | Sequence[PromptInput | Conversation]
_PoolingParams: TypeAlias = PoolingParams | Sequence[PoolingParams] | None
_Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None
_Output = TypeVar("_Output")


class LLM:
    """A loaded model. `model` is a hub name, a folder or a GGUF file; see docs/reference/engine.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = Engine(EngineConfig.from_options(model, options))
        self._request_ids = count()
        self._call_lock = self._engine.fork_guard.call_lock  # calls take turns; a stream, one for each step
        self._step_lock = threading.Lock()
        self._abandoned: deque[Request] = deque()  # to abort, once no step is running

    def get_tokenizer(self) -> PublicTokenizer:
        return self._engine.public_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's generation config, which a request gets if it passes no parameters."""
        return self._engine.info.default_params.clone()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Continues raw prompts, in which control tokens and media markers are meant as written."""
        options = PromptOptions(mm_processor_kwargs, drop_oldest_media)
        jobs = self._generation_jobs(_listed(prompts), sampling_params, options, lora_request)
        if priority is not None:
            each = _one_each("priority", priority, len(jobs))
            jobs = [replace(job, priority=own) for job, own in zip(jobs, each, strict=True)]
        return self._collect(jobs, use_tqdm, Delta.output)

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
        media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        drop_oldest_media: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. Whatever the messages say stays text."""
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        chats = [Chat(turns, chat) for turns in (messages if is_many else [messages])]
        options = PromptOptions(mm_processor_kwargs, drop_oldest_media, media_io_kwargs)
        jobs = self._generation_jobs(chats, sampling_params, options, lora_request)
        return self._collect(jobs, use_tqdm, Delta.output)

    def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        drop_oldest_media: bool = False,
    ) -> Generator[RequestOutput, None, None]:
        """Answers a conversation or a raw prompt. Each output has only the new text, tokens and logprobs.

        Closing the stream aborts its request. The bar shows the media's progress until the first token.
        """
        chat = ChatOptions(
            chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs
        )
        options = PromptOptions(mm_processor_kwargs, drop_oldest_media, media_io_kwargs)
        jobs = self._generation_jobs([chat_or_raw(prompt, chat)], sampling_params, options, lora_request)
        requests = self._engine.read_and_plan(jobs)
        is_shown = use_tqdm and bool(requests[0].planned.layout.items)
        with (
            progress("unit", shown=is_shown, desc="Encoding", leave=False) as bar,
            closing(self._run(requests)) as steps,
        ):
            for request in steps:
                with self._call_lock:
                    if request.error:
                        raise request.error
                    output = request.take().output() if request.has_news else None
                if output:
                    bar.close()
                    yield output
                    if output.finished:
                        return
                elif not bar.disable:
                    done, bar.total = request.units_read
                    bar.update(done - bar.n)

    def watch(
        self,
        source: str | os.PathLike[str] | Iterable[object],
        question: str,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> Generator[WatchOutput, None, None]:
        """Answers a question every few seconds about the last few. docs/live-video.md is the guide."""
        watch = Watch(self._engine.info, question, options)
        params = self._engine.info.default_params if sampling_params is None else sampling_params
        with closing(watch.open(source)) as feed:
            while window := feed.take().result():
                job = Job(watch.chat(window), params, watch.prompt_options, lora_request)
                (output,) = self._collect([job], False, Delta.output)
                yield watch_output(window, output, self._engine.info.without_thoughts(output))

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
        jobs = _pooling_jobs(
            prompts, pooling_params, pooling_task, lora_request, mm_processor_kwargs, add_generation_prompt
        )
        return self._collect(jobs, use_tqdm, Delta.pooling_output)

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
        jobs = _pooling_jobs(
            prompts, pooling_params, "embed", lora_request, mm_processor_kwargs, add_generation_prompt
        )
        return self._collect(jobs, use_tqdm, Delta.embedding_output)

    def score(
        self,
        query: PromptInput | Sequence[PromptInput],
        documents: PromptInput | Sequence[PromptInput],
        *,
        instruction: str | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: _Adapters = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Has a reranker or an embedder say how well each document fits the query, or its own of several."""
        pairs, options = pairs_of(query, documents, instruction), PromptOptions(mm_processor_kwargs)
        adapters = _one_each("lora_request", lora_request, len(pairs))
        jobs = [
            Job(pair, None, options, adapter, place, PoolingParams())
            for pair, adapter, place in zip(pairs, adapters, places_in("documents", len(pairs)), strict=True)
        ]
        scoring = Scoring(jobs, by_cosine=self._engine.info.scores_by_cosine)
        try:
            outputs = self._collect(scoring.jobs, use_tqdm, lambda output: output)
        except FovealError as error:
            if error.results:
                error.results = [_score_or_error([error.results[i] for i in each]) for each in scoring.sides]
            raise
        return [output.scoring_output() for output in scoring.scores(outputs)]

    def image_embeds(
        self,
        image: object,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Encodes an image. The result can stand for it in any prompt that has the same options."""
        prompt = {"multi_modal_data": {"image": [image]}}
        jobs = _pooling_jobs(prompt, None, "token_embed", lora_request, mm_processor_kwargs, False)
        (request,) = self._engine.read_and_plan(jobs)
        self._engine.preprocess(request)
        with self._turn():
            rows = self._engine.encode_units(request)
        size = torch.tensor(request.prepared.media[0].source_size)
        return {"image_embeds": rows.float().cpu(), "image_size": size}

    def reset_prefix_cache(self) -> bool:
        with self._turn():
            self._engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        with self._turn():
            self._engine.reset_mm_cache()

    def close(self) -> None:
        """Releases the weights and the caches, and ends any ranks. So does collection."""
        if not self._engine.fork_guard.is_lost:  # what it holds is then the parent's
            with self._call_lock:
                self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generation_jobs(
        self, prompts: Sequence[object], params: _Params, options: PromptOptions, adapters: _Adapters
    ) -> list[Job]:
        default = self._engine.info.default_params
        return [
            Job(prompt, default if own is None else own, options, adapter, place)
            for prompt, own, adapter, place in _for_each(prompts, "sampling_params", params, adapters)
        ]

    def _collect(
        self, jobs: Sequence[Job], use_tqdm: bool | Callable[..., Any], present: Callable[[Delta], _Output]
    ) -> list[_Output]:
        requests = self._engine.read_and_plan(jobs)
        outputs: dict[int, _Output] = {}
        errors: dict[int, FovealError] = {}
        options: dict[str, Any] = {"total": len(jobs), "desc": "Prompts", "leave": False}
        bar = (
            use_tqdm(**options, disable=None)
            if callable(use_tqdm)
            else progress("prompt", shown=use_tqdm, **options)
        )
        with closing(bar), self._call_lock, closing(self._run(requests)) as steps:
            for request in steps:
                if request.error:
                    errors[request.index] = request.error
                elif request.finished:
                    outputs[request.index] = present(request.take())
                else:
                    continue
                bar.update()
        if not errors:
            return [outputs[index] for index in range(len(jobs))]
        first = errors[min(errors)]
        first.results = [errors.get(index) or outputs[index] for index in range(len(jobs))]
        if place := jobs[min(errors)].place:
            first.path = (place, *first.path)
            first.args = (f"{first.args[0]} ({len(outputs)} others finished: see .results)",)
        raise first

    def _run(self, pending: deque[Request]) -> Generator[Request, None, None]:
        """After each step, yields the requests in the engine, each once more after its end.

        Other calls may take steps between those. Closing this aborts whatever is left.
        """
        engine, running, ready = self._engine, list[Request](), deque[Request]()
        try:
            while pending or ready or running:
                with self._turn():
                    # Pixels are decoded only once the scheduler could use them, so memory stays flat.
                    while (pending or ready) and engine.has_capacity:
                        ready = ready or preprocess_next(engine, pending)
                        running.append(request := ready.popleft())
                        request.id = str(next(self._request_ids))
                        if not request.error:
                            engine.add(request)
                    engine.step()
                    moved, running = running, [request for request in running if not request.finished]
                yield from moved
        finally:
            # The collector may close a stream at any moment, even within a step on this thread.
            self._abandoned += running
            if self._step_lock.acquire(blocking=False):
                try:
                    self._abort_abandoned()
                finally:
                    self._step_lock.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._engine.fork_guard.check()
        with self._call_lock, self._step_lock:
            if self._abandoned:
                self._abort_abandoned()
            yield

    @critical_section()
    def _abort_abandoned(self) -> None:
        while self._abandoned:
            self._engine.abort(self._abandoned.popleft())


def chat_or_raw(prompt: object, chat: ChatOptions, *, pooling: bool = False) -> object:
    if _is_conversation(prompt):
        return Chat(prompt, chat)
    for name, default in vars(ChatOptions(add_generation_prompt=not pooling)).items():
        if getattr(chat, name) != default:
            raise RequestError(f"{name} applies to conversations only.", name)
    return prompt


def _score_or_error(sides: Sequence[Any]) -> ScoringRequestOutput | FovealError:
    errors = [side for side in sides if isinstance(side, FovealError)]
    return errors[0] if errors else scored(sides).scoring_output()


def _is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(first, Mapping) and "role" in first for first in value[:1]
    )


def _listed(prompts: object) -> Sequence[object]:
    return prompts if isinstance(prompts, list | tuple) else [prompts]


def _pooling_jobs(
    prompts: object,
    params: _PoolingParams,
    task: str | None,
    adapters: _Adapters,
    mm_processor_kwargs: object,
    add_generation_prompt: bool,
) -> list[Job]:
    chat = ChatOptions(add_generation_prompt=add_generation_prompt)
    listed = [prompts] if _is_conversation(prompts) else _listed(prompts)
    given = [chat_or_raw(prompt, chat, pooling=True) for prompt in listed]
    options = PromptOptions(mm_processor_kwargs)
    return [
        Job(prompt, None, options, adapter, place, PoolingParams() if own is None else own, task)
        for prompt, own, adapter, place in _for_each(given, "pooling_params", params, adapters)
    ]


def _for_each(
    prompts: Sequence[object], params_name: str, params: object, adapters: object
) -> Iterator[tuple[Any, ...]]:
    """Each prompt with its params, its adapter and its place."""
    size = len(prompts)
    own = _one_each(params_name, params, size), _one_each("lora_request", adapters, size)
    return zip(prompts, *own, places_in("prompts", size), strict=True)


def _one_each(name: str, value: object, prompts: int) -> Sequence[Any]:
    each = value if isinstance(value, list | tuple) else [value] * prompts
    if len(each) != prompts:
        raise RequestError(f"{name} has {len(each)} entries for {prompts} prompts.", name)
    return each
