"""Chooses tokens. Each row is handled alone, and each draw depends only on its seed and its place."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foveal.sampling_params import SamplingParams
from foveal.step import Draw, RankedToken, Sample
from foveal.worker.isolation import require_finite

FORBIDDEN = "the options forbid every token"
HOTTEST = 1e30  # a temperature that float32 still holds
_GREEDY_BELOW = 1e-5
_FIRST_GUESS = 128  # tokens that top_p looks at before it looks at more


def sample(logits: Tensor, draw: Draw) -> Sample:
    """logits: [vocabulary]."""
    params = draw.sampling.params
    logits = logits if logits.dtype == torch.float32 else logits.float()
    require_finite(logits, "a row of logits")
    scores = _adjusted(logits, draw)
    best = _argmax(scores)
    if scores is not logits and scores[best] == -torch.inf:
        raise ValueError(FORBIDDEN)
    if is_greedy(params):
        token_id = best
    else:
        token_id = _choose(
            (scores - scores[best]) / min(params.temperature, HOTTEST), params, uniform_of(draw)
        )
    return Sample(token_id, () if params.logprobs is None else ranked(logits, token_id, params.logprobs))


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW or params.top_k == 1


def _argmax(scores: Tensor) -> int:
    return int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())  # NumPy's is vectorised


def _adjusted(logits: Tensor, draw: Draw) -> Tensor:
    params = draw.sampling.params
    generated = draw.generated
    counts_output = generated and (params.presence_penalty or params.frequency_penalty)
    bans_stops = generated < params.min_tokens
    repels = params.repetition_penalty != 1
    if not (
        params.logit_bias or repels or counts_output or bans_stops or params.allowed_token_ids or draw.allowed
    ):
        return logits

    def ids(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=logits.device)

    scores = logits.clone()
    if params.logit_bias:
        scores[ids(list(params.logit_bias))] += scores.new_tensor(list(params.logit_bias.values()))
    if repels:
        seen = ids(list(set(draw.token_ids)))
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / params.repetition_penalty, old * params.repetition_penalty)
    if counts_output:
        seen, counts = torch.unique(ids(draw.token_ids[draw.prompt_length :]), return_counts=True)
        scores[seen] -= counts * params.frequency_penalty + params.presence_penalty
    if bans_stops:
        scores[ids(list(draw.sampling.stop_token_ids))] = -torch.inf
    if params.allowed_token_ids:
        allowed = ids(params.allowed_token_ids)
        scores = torch.full_like(scores, -torch.inf).index_copy_(0, allowed, scores[allowed])
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0).to(scores.device), -torch.inf)
    return scores


def uniform_of(draw: Draw) -> float:
    """In (0, 1]. A hash needs no state, so pre-emption and neighbours cannot disturb it."""
    bits = hashlib.blake2b(f"{draw.sampling.seed} {draw.generated}".encode(), digest_size=8).digest()
    return ((int.from_bytes(bits) >> 11) + 1) / 2**53


def _choose(scores: Tensor, params: SamplingParams, uniform: float) -> int:
    """Applies min_p, top_k and top_p in that order. Sums are cumulative, as those run in one fixed order."""
    weights = torch.softmax(scores, dim=0).double()
    candidates = None
    if params.min_p:
        weights = torch.where(weights >= params.min_p * weights.max(), weights, 0)
    if 0 < params.top_k < len(weights):
        weights, candidates = weights.topk(params.top_k)
    if params.top_p < 1:
        weights, nucleus = _nucleus(weights, params.top_p)
        candidates = nucleus if candidates is None else candidates[nucleus]
    cumulative = weights.cumsum(0)
    chosen = int(torch.searchsorted(cumulative, uniform * cumulative[-1]))
    return chosen if candidates is None else int(candidates[chosen])


def _nucleus(weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The fewest likeliest tokens that reach `share`, found without sorting the vocabulary."""
    target, count = share * weights.cumsum(0)[-1], _FIRST_GUESS
    while True:
        top, indices = weights.topk(min(count, len(weights)))
        cumulative = top.cumsum(0)
        if cumulative[-1] >= target or count >= len(weights):
            size = int(torch.searchsorted(cumulative, target)) + 1
            return top[:size], indices[:size]
        count *= 8


def ranked(logits: Tensor, token_id: int, count: int) -> list[RankedToken]:
    logprobs = torch.log_softmax(logits, dim=0)
    values, indices = logprobs.topk(min(count, len(logprobs)))
    own = logprobs[token_id]
    return ranking(token_id, indices.tolist(), values.tolist(), float(own), int((logprobs > own).sum()) + 1)


def ranking(
    token_id: int, ids: Sequence[int], logprobs: Sequence[float], own_logprob: float, own_rank: int
) -> list[RankedToken]:
    """The chosen token, and then the likeliest. Among those, its rank is its place, so that ties agree."""
    likeliest = [RankedToken(*entry, rank) for rank, entry in enumerate(zip(ids, logprobs, strict=True), 1)]
    own = next((entry for entry in likeliest if entry.token_id == token_id), None)
    return [own or RankedToken(token_id, own_logprob, own_rank), *likeliest]
