"""The engine: a model, and each stage that a request passes. `LLM` and `AsyncLLM` drive it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from anyio.from_thread import start_blocking_portal

from foveal.core.step import HeadCall, Pool, Verdict
from foveal.engine.core import EngineCore
from foveal.engine.forks import ForkGuard
from foveal.engine.interrupts import critical_section
from foveal.engine.public_tokenizer import PublicTokenizer
from foveal.engine.request import Job, Request
from foveal.engine.startup import build
from foveal.errors import EngineError, MediaError, RequestError, at
from foveal.loader.checkpoint import Checkpoint
from foveal.media.cancellation import check_cancelled
from foveal.media.downloads import Downloads
from foveal.media.image import Image
from foveal.models.family import Family
from foveal.options import checks
from foveal.options.engine import EngineConfig
from foveal.options.sampling import LEAST_BIAS, SamplingParams
from foveal.parsers.after_thoughts import AfterThoughts, all_tokens_but
from foveal.parsers.thought_budget import Spending, ThoughtBudget
from foveal.parsers.thoughts import Phase, unforced
from foveal.prompt.inputs import Chat, Inputs
from foveal.prompt.layout import FitOptions
from foveal.prompt.planner import Opened
from foveal.prompt.retrieval import Pair, blanked
from foveal.speculative.sources import Reference
from foveal.structured_outputs.bans import Bans
from foveal.structured_outputs.constraint import Constraint
from foveal.structured_outputs.matcher import Grammars, Matcher
from foveal.worker.in_process import InProcess

CLOSED = "This engine has been closed."


class Load(NamedTuple):
    running: int  # sequences
    waiting: int
    kv_cache_usage: float
    pinned_units: int


class Engine:
    """`read`, `plan` and `preprocess` are safe from any thread. The rest takes one thread at a time."""

    def __init__(
        self,
        config: EngineConfig,
        *,
        trusted: bool = True,
        family: Family | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """A `trusted` caller is a program on this machine, and not a server's client."""
        self.info, self._planner, self._pooler, self.adapters, core = build(
            config, trusted, family, checkpoint
        )
        self._open_core: EngineCore | None = core
        self.fork_guard = ForkGuard(survives=isinstance(core.executor, InProcess) and core.executor.is_on_cpu)
        self._grammars = Grammars(self.info.tokenizer, self.info.vocab_size, self.info.eos_ids)

    def read(self, jobs: Sequence[Job]) -> tuple[list[Request], Downloads]:
        """Checks each job's shape and options, and finds the URLs to fetch before `plan`."""
        self.fork_guard.check()
        if self._open_core is None:
            raise EngineError(CLOSED)
        requests: list[Request] = []
        call, downloads = object(), Downloads(self._planner.settings.access)
        for index, job in enumerate(jobs):
            check_cancelled()
            with at(job.place):
                checks.integer("priority", job.priority, -(2**63), 2**63 - 1)
                is_shared = index and job.params is jobs[index - 1].params  # and so checked and held once
                params = requests[-1].params if is_shared else self._checked(job)
                readout = self._readout(job)
                inputs = self._inputs(job.prompt, job, readout).fetching(downloads, job.place)
                if job.options.truncation and self._is_framed(readout):
                    inputs = replace(inputs, spared=self._inputs(blanked(job.prompt), job, readout))
            requests.append(Request(job, call, index, inputs, params, readout))
        return requests, downloads

    def plan(self, requests: Sequence[Request], charge: Callable[[Request], object] | None = None) -> None:
        """Lays out each prompt's exact tokens from probed sizes, so that a refusal wastes no work.

        `charge` sees each once it is planned, and may refuse the rest.
        """
        opened: Opened = {}
        grammars: dict[int, Matcher | None] = {}  # by their params, which prompts may share
        constraints: dict[tuple[int, Phase], Constraint | None] = {}
        for request in requests:
            check_cancelled()
            job, params = request.job, request.params
            is_counted = job.params is None and job.pooling is None
            max_tokens = None if is_counted else params.max_tokens
            fit = FitOptions(max_tokens, job.options.drop_oldest_media, is_counted, job.options.truncation)
            with at(job.place):
                if id(params) not in grammars:
                    structure = params.structured_outputs
                    grammars[id(params)] = self._grammars.start(structure) if structure else None
                request.adapter = self.adapters.own if job.lora is None else self.adapters.get(job.lora)
                request.planned = self._planner.plan(request.inputs, fit, opened)
                token_ids, grammar = request.planned.layout.token_ids, grammars[id(params)]
                if job.check_length:
                    job.check_length(len(token_ids))
                thoughts = self.info.thoughts if params._is_constrained or params.stop else None
                phase = thoughts.phase_after(token_ids) if thoughts else "over"
                if thoughts and isinstance(job.prompt, Chat) and thoughts.are_spared_by(params.stop or ()):
                    request.thinking = thoughts, unforced(phase)
                if (id(params), phase) not in constraints:
                    constraints[id(params), phase] = self._constraint(params, grammar, phase)
                request.constraint = constraints[id(params), phase]
            if charge:
                charge(request)

    def read_and_plan(self, jobs: Sequence[Job]) -> deque[Request]:
        """Both, with the downloads between them, for a caller that may block. The most urgent come first."""
        requests, downloads = self.read(jobs)
        if downloads:
            with start_blocking_portal() as portal:  # an event loop of its own, as this thread may have one
                portal.call(downloads.fetch)
        self.plan(requests)
        return deque(sorted(requests, key=lambda request: request.job.priority))

    def preprocess(self, request: Request) -> None:
        """Turns its media into units. Pixels are large, so this waits until the scheduler could use them."""
        request.prepared = self._planner.prepare(request.planned, request.adapter)
        if self._core.drafts and request.params.max_tokens != 0 and (text := _expected_text(request)):
            request.reference = Reference(text, self.info.tokenizer, self.info.vocab_size)
        del request.inputs, request.planned  # which hold the media's files

    def add(self, request: Request) -> None:
        self._core.add(request)

    def step(self, *, paced: bool = False) -> list[Request]:
        return self._core.step(paced=paced)

    def abort(self, request: Request) -> None:
        if self._open_core:
            self._open_core.abort(request)

    def encode_units(self, request: Request) -> torch.Tensor:
        """[rows, planes * width] for a decoded request's media, outside any step and any cache."""
        return torch.cat(
            [self._core.executor.encode(unit).flatten(1) for unit in request.prepared.prompt.units]
        )

    @critical_section()
    def reset_prefix_cache(self) -> None:
        self._core.scheduler.pages.forget()
        if states := self._core.scheduler.states:
            states.slots.forget()

    def reset_mm_cache(self) -> None:
        self._planner.processor_cache.clear()
        self._core.reset_encoder_cache()

    def public_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._planner.reader)

    @property
    def is_busy(self) -> bool:
        return self._core.is_busy

    @property
    def has_capacity(self) -> bool:
        return self._core.scheduler.has_capacity

    @property
    def encode_seconds(self) -> float:
        """Of the last step."""
        return self._core.encode_seconds

    def load(self) -> Load:
        """Any thread may ask."""
        scheduler = self._core.scheduler
        usage = scheduler.pages.held / scheduler.pages.size
        return Load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.units.pinned)

    def health_error(self) -> str | None:
        """Why it can run no more steps, if so. Any thread may ask."""
        return core.executor.health_error() if (core := self._open_core) else CLOSED

    def close(self) -> None:
        """Releases the weights and the caches, and ends any ranks."""
        core, self._open_core = self._open_core, None
        self._planner.processor_cache.clear()
        if core:
            core.executor.close()

    @property
    def _core(self) -> EngineCore:
        if (core := self._open_core) is None:
            raise EngineError(CLOSED)
        return core

    def _readout(self, job: Job) -> Pool | HeadCall | Verdict | None:
        if isinstance(job.prompt, Pair):
            return self._pooler.scoring()
        return None if job.pooling is None else self._pooler.readout(job.pooling, job.task)

    def _is_framed(self, readout: Pool | HeadCall | Verdict | None) -> bool:
        """Whether the prompt goes between words on which the model was trained."""
        embeds = isinstance(readout, Pool) and readout.kind != "ALL"
        return isinstance(readout, Verdict) or (embeds and bool(self._pooler.published.retrieval.instruction))

    def _inputs(self, prompt: object, job: Job, readout: Pool | HeadCall | Verdict | None) -> Inputs:
        retrieval, options = self._pooler.published.retrieval, job.options
        if isinstance(prompt, Pair):
            prompt = retrieval.to_score(prompt)
        elif isinstance(readout, Pool) and readout.kind != "ALL":
            prompt, options = retrieval.to_embed(prompt, options)
        if isinstance(prompt, Chat) and isinstance(tools := prompt.options.tools, list | tuple) and tools:
            prompt = replace(prompt, options=replace(prompt.options, tools=list(map(self._declared, tools))))
        return self._planner.reader.read(prompt, options)

    def _declared(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        """As the chat template needs it. Only a schema that is enforced must be sound."""
        if isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping):
            with suppress(ValueError, TypeError, RecursionError):
                syntax = self.info.tool_syntax(self.info.tokenizer)
                return {**tool, "function": syntax.declaration(dict(function))}
        return tool

    def _constraint(self, params: SamplingParams, grammar: Matcher | None, phase: Phase) -> Constraint | None:
        info = self.info
        held: Constraint | None = grammar
        if grammar and info.thoughts and phase != "over":
            held = AfterThoughts(grammar, info.thoughts, phase, all_tokens_but(info.eos_ids, info.vocab_size))
        if params._has_bans:
            held = Bans.of(params, held, info.tokenizer, info.vocab_size)
        if info.thoughts and (budget := params.thinking_token_budget) is not None:
            held = ThoughtBudget(held, info.thoughts, Spending(unforced(phase), budget), info.vocab_size)
        return held

    def _checked(self, job: Job) -> SamplingParams:
        """The engine's own copy, held against this model's vocabulary."""
        given = SamplingParams() if job.params is None else job.params
        if not self.info.has_decoder and job.params is not None:
            raise RequestError(
                "This model cannot generate: it has no decoder. It embeds and scores pictures and texts."
            )
        if self.info.missing_head and job.params is not None:
            raise RequestError(
                f"This model cannot generate: its checkpoint lacks the tensor {self.info.missing_head}."
            )
        if not isinstance(given, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", given)
        params = given._checked_copy(self.info.vocab_size)
        if suppressed := self.info.suppressed_ids:
            params.logit_bias = {**dict.fromkeys(suppressed, LEAST_BIAS), **(params.logit_bias or {})}
        if params.min_tokens and params.allowed_token_ids:
            stop_ids = {*(() if params.ignore_eos else self.info.eos_ids), *(params.stop_token_ids or ())}
            if stop_ids.issuperset(params.allowed_token_ids):
                raise RequestError(
                    "allowed_token_ids has only stop tokens, which min_tokens bans.", "min_tokens"
                )
        if job.params is None or not job.answers:
            params.max_tokens = 0
        return params


def _expected_text(request: Request) -> str:
    """The caller's prediction, or else the text layers of the prompt's pages."""
    if request.params.prediction:
        return request.params.prediction
    layers = []
    for entry in request.planned.layout.items:
        if isinstance(entry.item.media, Image) and not entry.dropped:
            with suppress(MediaError):  # it would only have added speed
                layers.append(entry.item.media.text_layer())
    return " ".join(filter(None, layers))
