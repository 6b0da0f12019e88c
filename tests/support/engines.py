"""Small helpers for driving an engine, and for looking inside one."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import PIL.Image
import torch

from foveal import SamplingParams
from foveal.core.step import PAGE_TOKENS, Sample
from foveal.engine.request import Job
from foveal.prompt.inputs import Chat
from foveal.prompt.planner import Planner
from foveal.worker import model_runner


def greedy(max_tokens=4, **options):
    return SamplingParams(
        **{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 5} | options
    )


def noise(width=96, height=64, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def user(*parts):
    """A one-turn conversation from strings, PIL images and ready-made parts."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else part
        if isinstance(part, dict)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def bits(output):
    """All of an answer that must not depend on how it was computed."""
    return [(answer.token_ids, answer.text, answer.logprobs) for answer in output.outputs]


@contextmanager
def recorded_logits(forced=None):
    """Collects the whole row of logits behind every token that any engine samples.

    With `forced`, a request answers those tokens, so that a near tie cannot send it down another path.
    """
    rows, sample = [], model_runner.sample

    def record(logits, draw):
        rows.append(logits.clone())
        return sample(logits, draw) if forced is None else Sample(forced[draw.generated])

    with mock.patch.multiple(model_runner, sample=record, logits_needed=lambda _: None):
        yield rows


def mean_kl(reference_logits, logits):
    reference, ours = (torch.log_softmax(x.double(), dim=-1) for x in (reference_logits, logits))
    return float((reference.exp() * (reference - ours)).sum(dim=-1).mean())


def decoded(llm, prompt, params=None, lora=None):
    """A request that is ready for the engine. A list is a conversation."""
    job = Job(Chat(prompt) if isinstance(prompt, list) else prompt, params or greedy(1), lora=lora)
    (request,) = llm._engine.read_and_plan([job])
    llm._engine.preprocess(request)
    return request


def add(llm, prompt, params, lora=None):
    """Puts a request into the engine, for a test that takes the steps itself."""
    llm._engine.add(request := decoded(llm, prompt, params, lora))
    return request


def ledger(llm):
    """What requests still own: sequences, pages and pinned units. All are 0 on an idle engine."""
    scheduler = llm._engine._core.scheduler
    return len(scheduler.running) + len(scheduler.waiting), scheduler.pages.held, scheduler.units.pinned


def runner_of(llm):
    return llm._engine._core.executor.runner


def page_bytes(llm):
    """What one page takes of `kv_cache_memory_bytes`: keys and values of all layers, and hidden states."""
    ops, config = runner_of(llm)._ops, runner_of(llm)._decoder.config
    return config.depth * ops.page_bytes(config.heads) + PAGE_TOKENS * config.width * ops.dtype.itemsize


@contextmanager
def recorded_layouts():
    """Yields a list, which gets the layout of each prompt that runs."""
    layouts, prepare = [], Planner.prepare

    def record(planner, planned, adapter):
        layouts.append(planned.layout)
        return prepare(planner, planned, adapter)

    with mock.patch.object(Planner, "prepare", record):
        yield layouts
