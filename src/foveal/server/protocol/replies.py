"""The parts of replies that several routes share."""

import base64
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from numpy.typing import NDArray

from foveal.core.outputs import CompletionOutput, Logprob, RequestOutput
from foveal.server.protocol.wire import LOWEST_LOGPROB, Json
from foveal.tokenizer.tokenizer import Tokenizer

Encoding: TypeAlias = Literal["float", "base64"]
BYTES_PER_VALUE = {"float": 48, "base64": 20}  # the value, and the copies of its text on the way out


class Scored(NamedTuple):
    token_id: int
    logprob: float


class Scores(NamedTuple):
    """Of one generated token."""

    chosen: Scored
    likeliest: list[Scored]


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def usage(outputs: Iterable[RequestOutput]) -> Json:
    prompt = generated = cached = accepted = rejected = 0
    for output in outputs:
        prompt += len(output.prompt_token_ids)
        generated += sum(len(answer.token_ids) for answer in output.outputs)
        cached += output.num_cached_tokens
        accepted += output.metrics.num_accepted_prediction_tokens
        rejected += output.metrics.num_rejected_prediction_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": rejected,
        },
    }


def media_field(output: RequestOutput) -> Json:
    """Empty for a prompt without media."""
    reports = [
        {
            **asdict(seen),
            "num_encoded_units": seen.num_encoded_units,
            "num_cached_units": seen.num_cached_units,
        }
        for seen in output.media
    ]
    return {"media": reports} if reports else {}


def answer_scores(answer: CompletionOutput, count: int | None) -> list[Scores]:
    if count is None or not answer.logprobs:
        return []
    return [
        _scores(token_id, row, count) for token_id, row in zip(answer.token_ids, answer.logprobs, strict=True)
    ]


def prompt_scores(output: RequestOutput, count: int, start: int = 0) -> list[Scores]:
    """Of the prompt's tokens after the one at `start`."""
    pairs = list(zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=True))[start + 1 :]
    return [_scores(token_id, row, count) for token_id, row in pairs if row]


def token_logprobs(steps: Iterable[Scores], tokenizer: Tokenizer, as_ids: bool = False) -> Iterator[Json]:
    """In the form of chat completions and of responses."""

    def entry(scored: Scored) -> Json:
        data = tokenizer.bytes_of(scored.token_id)
        token = spelling(scored.token_id, tokenizer, as_ids) if as_ids else data.decode(errors="replace")
        return {"token": token, "logprob": scored.logprob, "bytes": list(data)}

    return ({**entry(chosen), "top_logprobs": list(map(entry, likeliest))} for chosen, likeliest in steps)


def spelling(token_id: int, tokenizer: Tokenizer, as_id: bool) -> str:
    """Distinct for each piece of a character too, as a key must be."""
    if as_id:
        return f"token_id:{token_id}"
    data = tokenizer.bytes_of(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def array_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Narrower floats, which few clients can read, become float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


def spelt(array: NDArray[Any], encoding: Encoding) -> object:
    """For `json_response`. Base64 holds the values little-endian, in row-major order."""
    if encoding == "float":
        return array
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()


def _scores(token_id: int, row: dict[int, Logprob], count: int) -> Scores:
    ranked = sorted(row, key=lambda candidate: (row[candidate].rank, candidate))[:count]
    chosen, *likeliest = (Scored(i, max(LOWEST_LOGPROB, row[i].logprob)) for i in (token_id, *ranked))
    return Scores(chosen, likeliest)
