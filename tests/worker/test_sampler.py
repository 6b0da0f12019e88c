import math
from collections import Counter
from unittest import mock

import pytest
import torch

from foveal import RequestError, SamplingParams
from foveal.core.step import Sampling, SamplingMetadata, TokenCounts
from foveal.worker.sampler import ranked, sample

SHARES = [0.05, 0.5, 0.15, 0.3]


def draw(logits, history=(0,), prompt_length=1, seed=0, **options):
    counts = TokenCounts.of_prompt(history[:prompt_length]).after(history[prompt_length:])
    return sample(
        torch.as_tensor(logits),
        SamplingMetadata(
            Sampling(SamplingParams(**options), seed), counts, prompt_length, len(history) - prompt_length
        ),
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"top_k": -1}, SHARES),
        ({"temperature": 0.5}, [share**2 for share in SHARES]),
        ({"temperature": 1e-4}, [0, 1, 0, 0]),
        ({"temperature": 1e300, "allowed_token_ids": [0, 1]}, [1, 1, 0, 0]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.3]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),  # of what top_k leaves
        ({"min_p": 0.25}, [0, 0.5, 0.15, 0.3]),
        ({"logit_bias": {0: math.log(10)}}, [0.5, 0.5, 0.15, 0.3]),
    ],
    ids=str,
)
def test_tokens_come_at_their_rates(options, weights):
    trials = 600
    counts = Counter(
        draw(torch.tensor(SHARES).log(), seed=seed, **options).token_id for seed in range(trials)
    )
    for token_id, weight in enumerate(weights):
        share = weight / sum(weights)
        assert abs(counts[token_id] - trials * share) <= 4 * math.sqrt(trials * share * (1 - share))


def test_a_wide_nucleus_is_found_whole():
    logits = -torch.arange(5000) * 1e-6
    chosen = [draw(logits, seed=seed, top_p=0.5).token_id for seed in range(100)]
    assert 2300 < max(chosen) < 2500


def test_penalties():
    def best(logits, **options):  # token 0 is in the prompt; 1 has been written twice, and 2 once
        return draw(logits, history=[0, 1, 1, 2], temperature=0, **options).token_id

    assert best([3.0, 3.0, 3.0, 1.6], repetition_penalty=2) == 3
    assert best([-1.0, -1.0, -1.0, -1.9], repetition_penalty=2) == 3
    assert best([1.0, 1.9, 1.8, 0.0], presence_penalty=1) == 0
    assert best([0.0, 1.9, 1.8, 0.0], presence_penalty=1) == 1
    assert best([0.0, 1.9, 1.8, 0.0], frequency_penalty=1) == 2


def test_logprobs_are_the_models_own_and_include_the_chosen_token():
    result = draw(torch.tensor(SHARES).log(), logprobs=2, temperature=0.1, allowed_token_ids=[0])
    assert [(entry.token_id, entry.rank) for entry in result.logprobs] == [(0, 4), (1, 1), (3, 2)]
    assert [math.exp(entry.logprob) for entry in result.logprobs] == pytest.approx([0.05, 0.5, 0.3])


def test_logits_leave_their_device_before_any_arithmetic():
    logits, asked = (
        torch.tensor(SHARES).log(),
        SamplingMetadata(Sampling(SamplingParams(logprobs=1), 0), None, 1, 0),
    )
    elsewhere = mock.Mock(["to"], is_cpu=False, to=logits.to)
    assert sample(elsewhere, asked) == sample(logits, asked)


def test_a_block_is_ranked_as_its_rows_are_alone():
    logits, token_ids = torch.randn(9, 5003, generator=torch.Generator().manual_seed(0)), range(9)
    assert ranked(logits, token_ids, 3) == [ranked(logits[i, None], [i], 3)[0] for i in token_ids]


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_fail(poison):
    with pytest.raises(ValueError, match="not finite"):
        draw([0.0, poison])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, value)
            for name in ("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty")
            for value in (math.nan, math.inf, "1", -3, 10**400)
        ),
        *[
            ("n", 0),
            ("n", 10**6),
            ("top_p", 0),
            ("top_k", -2),
            ("top_k", 1.5),
            ("seed", 2**64),
            ("max_tokens", 0),
        ],
        *[
            ("min_tokens", 17),
            ("logprobs", 21),
            ("stop", ""),
            ("stop", [1]),
            ("stop", ["x"] * 999),
            ("ignore_eos", 1),
        ],
        *[
            ("allowed_token_ids", []),
            ("logit_bias", {1: math.nan}),
            ("logit_bias", {"x": 1}),
            ("logit_bias", [1]),
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_values_are_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})


def test_top_k_keeps_the_lowest_ids_of_equal_logits():
    assert {draw([0.0, 1, 2, 1, 1], seed=seed, top_k=2).token_id for seed in range(50)} == {1, 2}
