"""Chooses all of a step's tokens on the device, as `sampler` would, without waiting for it.

The options become arrays on the host, the choice is made from their copies on the device, and its
outcome is read on the host later.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.core.step import FORBIDDEN, PAGE_TOKENS, Chunk, Sample, SamplingMetadata
from foveal.ops.cuda.transfers import Arrays
from foveal.worker.sampler import HOTTEST, is_greedy, ranking, uniform_of

# Weights are integers: a parallel sum of floats need not ascend, and could land on a forbidden token.
_BEST_WEIGHT = 2.0**40
_KINDS = ("plain", "cut")  # those that keep the vocabulary's order, and those that top_k or top_p sort


class SamplingBatch:
    """A step's sampling, with a row of logits for each sequence."""

    def __init__(self, chunks: Sequence[Chunk], vocab_size: int) -> None:
        """`chunks` are those that sample."""
        self._vocab_size = vocab_size
        self._metadata = [chunk.metadata for chunk in chunks if chunk.metadata]
        params = [each.sampling.params for each in self._metadata]
        self._ranked = [row for row, each in enumerate(params) if each.logprobs is not None]
        self._likeliest = min(vocab_size, max((each.logprobs or 0 for each in params), default=0))
        self._candidates = 0  # as many as any row of the kind "cut" looks at
        self.arrays = self._biases() | self._penalties(chunks) | self._masks() | self._temperatures()
        if self._ranked:
            self.arrays["ranked"] = np.array(self._ranked)

    def _biases(self) -> Arrays:
        places: list[int] = []
        values: list[float] = []
        for row, metadata in enumerate(self._metadata):
            biases = dict(metadata.sampling.params.logit_bias or {})
            if metadata.generated < metadata.sampling.params.min_tokens:
                biases |= dict.fromkeys(metadata.sampling.stop_token_ids, -np.inf)
            places += [row * self._vocab_size + token_id for token_id in biases]
            values += biases.values()
        return {"bias_places": np.array(places), "biases": np.array(values, np.float32)} if places else {}

    def _penalties(self, chunks: Sequence[Chunk]) -> Arrays:
        """The tokens so far are in their pages already, so only the pages' numbers travel."""
        penalties, history = [], []
        for row, (chunk, metadata) in enumerate(zip(chunks, self._metadata, strict=True)):
            params = metadata.sampling.params
            penalties.append((params.repetition_penalty, params.frequency_penalty, params.presence_penalty))
            if penalties[-1] != (1, 0, 0):
                firsts = np.arange(0, chunk.end, PAGE_TOKENS)
                pages = np.array(chunk.pages[: len(firsts)])
                history.append(
                    [np.full_like(pages, row), pages, metadata.prompt_length - firsts, chunk.end - firsts]
                )
        if not history:
            return {}
        return {"penalties": np.array(penalties, np.float32), "history": np.hstack(history).astype(np.int32)}

    def _masks(self) -> Arrays:
        masks = {row: mask for row, mask in enumerate(map(self._mask, self._metadata)) if mask is not None}
        return {"masked": np.array(list(masks)), "masks": np.stack(list(masks.values()))} if masks else {}

    def _mask(self, metadata: SamplingMetadata) -> NDArray[np.uint8] | None:
        """A bit for each token, the lowest first."""
        size = -(-self._vocab_size // 8)
        mask = np.frombuffer(metadata.allowed, np.uint8)[:size] if metadata.allowed else None
        if listed := metadata.sampling.params.allowed_token_ids:
            flags = np.zeros(self._vocab_size, np.uint8)
            flags[listed] = 1
            bits = np.packbits(flags, bitorder="little")
            return bits if mask is None else bits & mask
        return mask

    def _temperatures(self) -> Arrays:
        kinds: dict[str, list[tuple[float, ...]]] = {kind: [] for kind in _KINDS}
        for row, metadata in enumerate(self._metadata):
            if not is_greedy(params := metadata.sampling.params):
                top_k = params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
                is_cut = top_k < self._vocab_size or params.top_p < 1
                self._candidates = max(self._candidates, top_k * is_cut)
                temperature = min(params.temperature, HOTTEST)
                kinds[_KINDS[is_cut]].append(
                    (row, temperature, params.min_p, top_k, params.top_p, uniform_of(metadata))
                )
        return {kind: np.array(rows, np.float64) for kind, rows in kinds.items() if rows}

    def choose(self, logits: Tensor, given: Mapping[str, Tensor], page_tokens: Tensor) -> dict[str, Tensor]:
        """logits: [rows, vocabulary]. `given` has `arrays` on the device; `page_tokens` is by slot."""
        logits = logits.float()
        scores = _adjusted(logits, given, page_tokens)
        best, tokens = scores.max(dim=1)
        for kind in _KINDS:
            if kind in given:
                rows = given[kind][:, 0].long()
                gaps = scores.index_select(0, rows) - best.index_select(0, rows)[:, None]
                tokens.index_copy_(0, rows, _sampled(gaps, given[kind], self._candidates * (kind == "cut")))
        outcome = {"tokens": tokens, "best": best, "largest": logits.abs().amax(dim=1)}
        if self._ranked:
            logprobs = torch.log_softmax(logits.index_select(0, given["ranked"]), dim=1)
            own = logprobs.gather(1, tokens.index_select(0, given["ranked"])[:, None])
            outcome["likeliest_logprobs"], outcome["likeliest"] = logprobs.topk(self._likeliest)
            outcome["own_logprob"], outcome["own_rank"] = own[:, 0], (logprobs > own).sum(dim=1) + 1
        return outcome

    def read(self, outcome: Arrays) -> list[Sample | str]:
        """From the host's copy of what `choose` gave: each row's sample, or why it has none."""
        samples = [Sample(token_id) for token_id in outcome["tokens"].tolist()]
        for index, row in enumerate(self._ranked):
            count, token_id = self._metadata[row].sampling.params.logprobs, samples[row].token_id
            ids, logprobs = (
                outcome[name][index, :count].tolist() for name in ("likeliest", "likeliest_logprobs")
            )
            own: Any = outcome["own_logprob"][index].item(), outcome["own_rank"][index].item()
            samples[row] = Sample(token_id, ranking(token_id, ids, logprobs, *own))
        return [
            "a row of logits is not finite" if not is_finite else FORBIDDEN if best == -np.inf else sample
            for sample, is_finite, best in zip(
                samples, np.isfinite(outcome["largest"]), outcome["best"].tolist(), strict=True
            )
        ]


def _adjusted(logits: Tensor, given: Mapping[str, Tensor], page_tokens: Tensor) -> Tensor:
    scores = logits
    if "biases" in given:
        scores = scores.flatten().index_add(0, given["bias_places"], given["biases"]).view_as(logits)
    if "history" in given:
        # Each is [pages, 1], and the ends count from their page's start.
        row, page, prompt_end, end = given["history"].long()[:, :, None]
        offset = torch.arange(PAGE_TOKENS, device=logits.device)
        places = (row * logits.shape[1] + page_tokens[page * PAGE_TOKENS + offset]).flatten()
        seen, counts = (
            logits.new_zeros(logits.numel()).index_add_(0, places, counted.flatten().float()).view_as(logits)
            for counted in (offset < end, (offset < end) & (offset >= prompt_end))
        )
        repetition, frequency, presence = given["penalties"].T[:, :, None]
        scores = torch.where(
            seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores
        )
        scores = torch.where(counts > 0, scores - (counts * frequency + presence), scores)
    if "masks" in given:
        bits = given["masks"][:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        is_banned = bits.flatten(1)[:, : logits.shape[1]] == 0
        masked = scores.index_select(0, given["masked"]).masked_fill(is_banned, -torch.inf)
        scores = scores.index_copy(0, given["masked"], masked)
    return scores


def _sampled(gaps: Tensor, options: Tensor, candidates: int) -> Tensor:
    """gaps: [rows, vocabulary], below each row's best. Even a row of NaN gives a token that exists."""
    _, temperature, min_p, top_k, top_p, uniform = options.T[:, :, None]
    shares = torch.exp(gaps / temperature.float()).nan_to_num(0)
    shares, order = shares.masked_fill(shares < min_p.float(), 0), None
    if candidates:
        shares, order = shares.topk(candidates)
        shares = shares.masked_fill(torch.arange(candidates, device=gaps.device) >= top_k, 0)
    cumulative = (shares * _BEST_WEIGHT).long().cumsum(dim=1)

    def reaching(share: Tensor, total: Tensor) -> Tensor:
        return torch.searchsorted(cumulative, torch.minimum((share * total).ceil().long(), total))

    total = cumulative[:, -1:]
    if candidates:
        total = cumulative.gather(1, reaching(top_p, total))
    chosen = reaching(uniform, total)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]
