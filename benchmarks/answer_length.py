"""How the cost of each per-token option grows from 1,000 tokens to 10,000. A part of limits.py.

Costs are CPU time on one thread. Attention is quadratic, so the plain answer's excess over ten times its
short form is allowed to every case. So is the copying of what a protocol repeats.
"""

import asyncio
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import httpx
import psutil
import torch

from foveal import LLM, AsyncLLM, SamplingParams
from tests.server.client import CHAT, said
from tests.support.checkpoints import save_llama
from tests.support.server import server_process

SHORT, LONG = 1000, 10_000
GROWTH, SECONDS_PER_BYTE = 15, 4e-9
Json = dict[str, Any]
SAMPLED = {"temperature": 5, "seed": 0, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "look"}}]

# Those of SamplingParams, which are the same behind every route.
OPTIONS: dict[str, Json] = {
    "plain": {},
    "logprobs": {"logprobs": 5},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "frequency_penalty": {"frequency_penalty": 0.01, "presence_penalty": 0.1},
    "stop": {"stop": ["the end of it", "\n\n\n\n\n\n"]},
    "repetition_detection": {
        "repetition_detection": {"max_pattern_size": 1024, "min_pattern_size": 8, "min_count": 10},
        "allowed_token_ids": [70, 71, 72, 73],
    },
    "bans": {"extra_args": {"no_repeat_ngram_size": 3}, "bad_words": ["a river"]},
    "regex": {"structured_outputs": {"regex": "[a-z ]{100000}"}},
    "grammar, drafted": {"structured_outputs": {"grammar": 'start: ("one " "two " "three ")+ "." start'}},
    "prediction": {"prediction": "The picture shows a river, a bridge and a market. " * 1000},
}


def chat(tokens: int, **fields: Any) -> Json:
    return {"messages": said("Hi"), "max_tokens": tokens, **SAMPLED, **fields}


def completion(tokens: int, **fields: Any) -> Json:
    return {"prompt": "Hi", "max_tokens": tokens, **SAMPLED, **fields}


def response(tokens: int, **fields: Any) -> Json:
    return {"input": "Hi", "max_output_tokens": tokens, **SAMPLED, **fields}


def generation(tokens: int, **fields: Any) -> Json:
    return {"text": "Hi", "sampling_params": {"max_new_tokens": tokens, **SAMPLED}, **fields}


# Those that each route spells for itself.
ROUTES: dict[str, tuple[str, Callable[[int], Json]]] = {
    "plain": (CHAT, chat),
    "logprobs": (CHAT, partial(chat, logprobs=True, top_logprobs=5, return_token_ids=True)),
    "tools": (CHAT, partial(chat, tools=TOOLS, stream_options={"continuous_usage_stats": True})),
    "echo, logprobs": ("/v1/completions", partial(completion, echo=True, logprobs=5)),
    "top_logprobs": ("/v1/responses", partial(response, top_logprobs=5)),
    "text": ("/generate", generation),
    "return_logprob": (
        "/generate",
        partial(generation, return_logprob=True, top_logprobs_num=5, logprob_start_len=0),
    ),
    "hidden states": ("/generate", partial(generation, return_hidden_states=True)),
}


class Cost(NamedTuple):
    seconds: float
    reply_bytes: int = 0


def offline(run: Callable[[SamplingParams], int], options: Json, tokens: int) -> Cost:
    started = time.process_time()
    generated = run(SamplingParams(max_tokens=tokens, **SAMPLED, **options))
    assert generated == tokens, f"the answer ended after {generated} tokens"
    return Cost(time.process_time() - started)


def served(url: str, pid: int, body: Callable[[int], Json], stream: bool, tokens: int) -> Cost:
    before = sum(psutil.Process(pid).cpu_times()[:2])
    with httpx.stream("POST", url, json={**body(tokens), "stream": stream}, timeout=600) as reply:
        assert reply.status_code == 200, json.loads(reply.read())
        size = sum(map(len, reply.iter_raw()))
    return Cost(sum(psutil.Process(pid).cpu_times()[:2]) - before, size)


def cases(model: Path, stack: ExitStack) -> Iterator[tuple[str, Callable[[int], Cost]]]:
    llm, async_llm = stack.enter_context(LLM(model)), AsyncLLM(model)
    stack.callback(async_llm.close)

    async def last_length(params: SamplingParams) -> int:
        return [len(output.outputs[0].token_ids) async for output in async_llm.generate("Hi", params)][-1]

    faces: dict[str, Callable[[SamplingParams], int]] = {
        "LLM.generate": lambda params: len(
            llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].token_ids
        ),
        "LLM.stream": lambda params: sum(len(out.outputs[0].token_ids) for out in llm.stream("Hi", params)),
        "AsyncLLM": lambda params: asyncio.run(last_length(params)),
    }
    for face, run in faces.items():
        for name in OPTIONS if face == "LLM.generate" else ("plain", "logprobs"):
            yield f"{face}: {name}", partial(offline, run, OPTIONS[name])
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        process, url = stack.enter_context(server_process(model))
    for name, (path, body) in ROUTES.items():
        for stream in (False, True):
            yield (
                f"{path}: {name}{', streamed' * stream}",
                partial(served, url + path, process.pid, body, stream),
            )


def report_answer_lengths(folder: Path, word: str) -> Iterator[bool]:
    """Runs the cases whose names, which begin with "length", have `word`."""
    torch.set_num_threads(1)  # a second would count the time that it spins
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = save_llama(folder, max_position_embeddings=LONG + 1000, **small)
    attention = None
    with ExitStack() as stack:
        for name, cost in cases(model, stack):
            if attention is not None and word not in f"length {name}":
                continue
            # Around the long run, since a busy machine's speed drifts.
            before, long, after = cost(SHORT), cost(LONG), [cost(SHORT), cost(SHORT)]
            short = before._replace(seconds=fmean(each.seconds for each in (before, *after)))
            if attention is None:
                attention = max(0, long.seconds - LONG / SHORT * short.seconds)
            repeated = max(0, long.reply_bytes - LONG / SHORT * short.reply_bytes)
            passed = long.seconds <= GROWTH * short.seconds + attention + repeated * SECONDS_PER_BYTE
            print(
                f"{'ok' if passed else 'FAILED':6} length {name:44}",
                f"{short.seconds:6.3f} {long.seconds:6.3f} s x{long.seconds / short.seconds:4.1f}",
                f"{repeated / 2**20:5.0f} MiB repeated",
                flush=True,
            )
            yield passed
