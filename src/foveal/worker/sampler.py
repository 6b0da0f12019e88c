"""Chooses tokens. Each row is handled alone, and its randomness depends only on its seed and its place."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foveal.core.step import FORBIDDEN, Chunk, RankedToken, Sample, SamplingMetadata
from foveal.options.sampling import SamplingParams
from foveal.worker.isolation import require_finite

HOTTEST = 1e30  # a temperature that float32 still holds
_GREEDY_BELOW = 1e-5
_FIRST_GUESS = 128  # tokens that top_p looks at before it looks at more


def sample(logits: Tensor, metadata: SamplingMetadata) -> Sample:
    """logits: [vocabulary]."""
    params = metadata.sampling.params
    if not (logits.is_cpu and logits.dtype == torch.float32):
        logits = logits.to("cpu", torch.float32)  # the sums below are in float64, which MPS lacks
    require_finite(logits, "a row of logits")
    scores = _adjusted(logits, metadata)
    best = _argmax(scores)
    if scores is not logits and scores[best] == -torch.inf:
        raise ValueError(FORBIDDEN)
    token_id = best if is_greedy(params) else _choose(scores, best, params, uniform_of(metadata))
    if params.logprobs is None:
        return Sample(token_id)
    return Sample(token_id, ranked(logits[None], [token_id], params.logprobs)[0])


def logits_needed(chunks: Sequence[Chunk]) -> int | None:
    """How many of each row's largest logits decide these chunks' samples, or None if any may."""
    most = 1
    for chunk in chunks:
        assert chunk.metadata
        params = chunk.metadata.sampling.params
        if (
            params.logprobs is not None
            or _is_adjusted(chunk.metadata)
            or any(d.allowed for d in chunk.drafts)
        ):
            return None
        if not is_greedy(params):
            if params.top_k <= 0:
                return None
            most = max(most, params.top_k)
    return most


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW or params.top_k == 1


def _argmax(scores: Tensor) -> int:
    return int(scores.numpy().argmax())  # NumPy's is vectorised


def _is_adjusted(metadata: SamplingMetadata) -> bool:
    params = metadata.sampling.params
    penalises = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    restricts = params.allowed_token_ids or metadata.allowed or metadata.generated < params.min_tokens
    return bool(params.logit_bias or penalises or restricts)


def _adjusted(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    if not _is_adjusted(metadata):
        return logits
    params, generated = metadata.sampling.params, metadata.generated
    counts_output = generated and (params.presence_penalty or params.frequency_penalty)
    bans_stops = generated < params.min_tokens
    repels = params.repetition_penalty != 1

    def ids(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64)

    scores = logits.clone()
    if params.logit_bias:
        scores[ids(list(params.logit_bias))] += scores.new_tensor(list(params.logit_bias.values()))
    if repels and metadata.counts:
        seen = torch.tensor(metadata.counts.ids)
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / params.repetition_penalty, old * params.repetition_penalty)
    if counts_output and metadata.counts:
        seen, counts = (torch.from_numpy(each[metadata.counts.in_answer > 0]) for each in metadata.counts)
        scores[seen] -= counts * params.frequency_penalty + params.presence_penalty
    if bans_stops:
        scores[ids(list(metadata.sampling.stop_token_ids))] = -torch.inf
    if params.allowed_token_ids:
        allowed = ids(params.allowed_token_ids)
        scores = torch.full_like(scores, -torch.inf).index_copy_(0, allowed, scores[allowed])
    if metadata.allowed:
        bits = np.unpackbits(np.frombuffer(metadata.allowed, np.uint8), count=len(scores), bitorder="little")
        scores.masked_fill_(torch.from_numpy(bits == 0), -torch.inf)
    return scores


def uniform_of(metadata: SamplingMetadata) -> float:
    """In (0, 1]. A hash needs no state, so pre-emption and neighbours cannot disturb it."""
    bits = hashlib.blake2b(f"{metadata.sampling.seed} {metadata.generated}".encode(), digest_size=8).digest()
    return ((int.from_bytes(bits) >> 11) + 1) / 2**53


def _choose(scores: Tensor, best: int, params: SamplingParams, uniform: float) -> int:
    """Applies top_k, min_p and top_p. Sums are cumulative, as those run in one fixed order."""
    candidates = _largest(scores, params.top_k) if 0 < params.top_k < len(scores) else None
    gaps = (scores if candidates is None else scores[candidates]) - scores[best]
    weights = torch.softmax(gaps / min(params.temperature, HOTTEST), dim=0).double()
    if params.min_p:
        weights = torch.where(weights >= params.min_p * weights.max(), weights, 0)
    if params.top_p < 1:
        weights, nucleus = _nucleus(weights, params.top_p)
        candidates = nucleus if candidates is None else candidates[nucleus]
    cumulative = weights.cumsum(0)
    chosen = int(torch.searchsorted(cumulative, uniform * cumulative[-1]))
    return chosen if candidates is None else int(candidates[chosen])


def _largest(scores: Tensor, count: int) -> Tensor:
    """From the largest down, and of equals the lowest id first, so that no smaller score has any say."""
    values = scores.numpy()
    reaching = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return torch.from_numpy(reaching[np.argsort(-values[reaching], kind="stable")[:count]])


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


def ranked(logits: Tensor, token_ids: Sequence[int], count: int) -> list[list[RankedToken]]:
    """logits: [tokens, vocabulary]. All rows are ranked before any is read, as a read waits for a GPU."""
    chosen = torch.tensor(token_ids, device=logits.device)
    logprobs = torch.log_softmax(logits, dim=1)
    values, indices = logprobs.topk(min(count, logprobs.shape[1]))
    own = logprobs.gather(1, chosen[:, None])
    columns = indices, values, own[:, 0], (logprobs > own).count_nonzero(dim=1) + 1
    return [ranking(*row) for row in zip(token_ids, *(column.tolist() for column in columns), strict=True)]


def ranking(
    token_id: int, ids: Sequence[int], logprobs: Sequence[float], own_logprob: float, own_rank: int
) -> list[RankedToken]:
    """The chosen token, and then the likeliest. Among those, its rank is its place, so that ties agree."""
    likeliest = [RankedToken(*entry, rank) for rank, entry in enumerate(zip(ids, logprobs, strict=True), 1)]
    own = next((entry for entry in likeliest if entry.token_id == token_id), None)
    return [own or RankedToken(token_id, own_logprob, own_rank), *likeliest]
