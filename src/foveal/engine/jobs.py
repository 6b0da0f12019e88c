"""A request, checked and planned, for whichever way in it came."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from foveal.engine.engine import Engine
from foveal.errors import RequestError
from foveal.prompt.chat_template import ChatOptions
from foveal.prompt.items import MediaOptions
from foveal.prompt.layout import Room
from foveal.prompt.planner import Planned, Planner
from foveal.sampling_params import SamplingParams

Plan: TypeAlias = Callable[[Planner, int | None], Planned]
"""Lays a prompt out, given the most tokens that its answer may take."""


class Job(NamedTuple):
    planned: Planned
    params: SamplingParams


def generation_job(engine: Engine, plan: Plan, params: object, lora_request: object) -> Job:
    checked, adapter = engine.checked(params), engine.adapters.get(lora_request)
    return Job(replace(plan(engine.planner, checked.max_tokens), adapter=adapter), checked)


def pooling_job(engine: Engine, plan: Plan, params: object, task: str | None, lora_request: object) -> Job:
    readout, adapter = engine.pooler.readout(params, task), engine.adapters.get(lora_request)
    planned = replace(plan(engine.planner, 0), adapter=adapter, readout=readout)
    return Job(planned, SamplingParams._without_answer())


def raw_plan(prompt: object, mm_processor_kwargs: object = None, drop_oldest_media: bool = False) -> Plan:
    def plan(planner: Planner, max_tokens: int | None) -> Planned:
        media = MediaOptions.checked(planner.processor, mm_processor_kwargs)
        return planner.plan_prompt(prompt, media, Room(max_tokens, drop_oldest_media))

    return plan


def chat_plan(
    messages: object,
    chat: ChatOptions,
    mm_processor_kwargs: object = None,
    drop_oldest_media: bool = False,
    media_io_kwargs: object = None,
    cache_salt: object = None,
) -> Plan:
    def plan(planner: Planner, max_tokens: int | None) -> Planned:
        media = MediaOptions.checked(planner.processor, mm_processor_kwargs, media_io_kwargs)
        return planner.plan_chat(messages, chat, media, Room(max_tokens, drop_oldest_media), cache_salt)

    return plan


def pooling_plan(prompt: object, add_generation_prompt: bool, mm_processor_kwargs: object) -> Plan:
    """For a raw prompt or a conversation."""
    if is_conversation(prompt):
        return chat_plan(
            prompt, ChatOptions(add_generation_prompt=add_generation_prompt), mm_processor_kwargs
        )
    if add_generation_prompt:
        raise RequestError("add_generation_prompt applies to conversations only.", "add_generation_prompt")
    return raw_plan(prompt, mm_processor_kwargs)


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(first, Mapping) and "role" in first for first in value[:1]
    )
