"""The device's sampler chooses what the host's does."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foveal import SamplingParams
from foveal.core.step import PAGE_TOKENS, Chunk, Sampling, SamplingMetadata, TokenCounts
from foveal.ops.cuda.transfers import Download, upload
from foveal.worker.cuda_sampler import SamplingBatch
from foveal.worker.sampler import sample

VOCAB = 43
tokens = st.integers(0, VOCAB - 1)
options = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from([0, 1e-4, 0.5, 3]),
        "top_k": st.sampled_from([-1, 1, 3, 20, 99]),
        "top_p": st.sampled_from([1e-9, 0.5, 0.95]),
        "min_p": st.sampled_from([0.2, 1]),
        "repetition_penalty": st.sampled_from([0.5, 2]),
        "presence_penalty": st.sampled_from([-1, 2]),
        "frequency_penalty": st.sampled_from([-0.5, 1]),
        "logit_bias": st.dictionaries(tokens, st.sampled_from([-100, 3]), max_size=3),
        "allowed_token_ids": st.lists(tokens, min_size=1, max_size=9),
        "min_tokens": st.sampled_from([1, 16]),
        "logprobs": st.sampled_from([0, 3]),
    },
)
draws = st.builds(
    lambda options, seed, prompt, answer, allowed: (
        SamplingMetadata(
            Sampling(SamplingParams(**options), seed, frozenset([0, 1])),
            TokenCounts.of_prompt(prompt).after(answer),
            len(prompt),
            len(answer),
            allowed,
        ),
        prompt + answer,
    ),
    options,
    st.integers(0, 99),
    st.lists(tokens, min_size=1, max_size=24),
    st.lists(tokens, max_size=24),
    st.none() | st.binary(min_size=8, max_size=8),
)


def on_device(device, logits, draws, histories):
    chunks, page_tokens = [], torch.full((3 * len(draws), PAGE_TOKENS), 2)
    for row, draw in enumerate(draws):
        pages, history = [3 * row + 2, 3 * row, 3 * row + 1], histories[row]
        for index, token_id in enumerate(history):
            page_tokens[pages[index // PAGE_TOKENS], index % PAGE_TOKENS] = token_id
        chunks.append(Chunk(row, len(history) - 1, history[-1:], None, pages, (), draw))
    batch = SamplingBatch(chunks, VOCAB)
    given = upload(batch.arrays, torch.device(device))
    outcome = Download(batch.choose(logits.to(device), given, page_tokens.flatten().to(device))).wait()
    assert ((outcome["tokens"] >= 0) & (outcome["tokens"] < VOCAB)).all()  # the next step may embed them
    return batch.read(outcome)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(draws, min_size=1, max_size=4), st.integers(0, 99))
def test_any_options_in_any_batch(device, drawn, seed):
    draws, histories = zip(*drawn, strict=True)
    logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 2, (len(draws), VOCAB))).float()
    for row, draw, chosen in zip(logits, draws, on_device(device, logits, draws, histories), strict=True):
        if isinstance(chosen, str):
            with pytest.raises(ValueError, match=chosen):
                sample(row, draw)
        else:
            expected = sample(row, draw)
            assert chosen.token_id == expected.token_id
            assert np.array(chosen.logprobs) == pytest.approx(np.array(expected.logprobs), abs=1e-5)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5}], ids=str)
def test_a_row_that_is_not_finite_fails_alone(device, poison, options):
    logits, draw = (
        torch.arange(2.0 * VOCAB).view(2, -1),
        SamplingMetadata(Sampling(SamplingParams(**options), 0), None, 1, 0),
    )
    logits[0, 5] = poison
    assert on_device(device, logits, [draw] * 2, [[1]] * 2) == [
        "a row of logits is not finite",
        sample(logits[1], draw),
    ]
