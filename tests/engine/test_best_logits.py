"""The head computes only the logits that a sampler needs, and that changes no token."""

from unittest import mock

import pytest
import torch

from foveal import LLM, SamplingParams
from foveal.ops.backend import Linear
from foveal.ops.cpu_backend import CpuBackend, instruction_sets
from tests.support.checkpoints import save_llama

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="there are no native kernels")

PROMPTS = ["The cat", "A long way from home"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("wide"), vocab_size=8192)
    with LLM(folder, max_model_len=128, speculative_config={"num_speculative_tokens": 0}) as llm:
        yield llm


def tokens_and_counts(llm, **options):
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=3, **options)
    with mock.patch.object(
        CpuBackend, "best_logits", autospec=True, side_effect=CpuBackend.best_logits
    ) as head:
        outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    return [output.outputs[0].token_ids for output in outputs], {call.args[3] for call in head.call_args_list}


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"temperature": 0}, {1}),
        ({"top_k": 5, "top_p": 0.9, "min_p": 0.01, "temperature": 3}, {5}),
        ({"top_p": 0.9}, set()),
        ({"temperature": 0, "repetition_penalty": 1.5}, set()),
        ({"temperature": 0, "presence_penalty": 1}, set()),
        ({"temperature": 0, "logit_bias": {7: 2}}, set()),
        ({"temperature": 0, "allowed_token_ids": [5, 6, 7]}, set()),
    ],
    ids=str,
)
def test_asking_for_logprobs_changes_no_token(llm, options, counts):
    expected, whole = tokens_and_counts(llm, logprobs=0, **options)
    assert not whole
    assert tokens_and_counts(llm, **options) == (expected, counts)


@pytest.mark.parametrize("name", instruction_sets())
def test_the_largest_logits_are_exact_and_most_others_are_not_computed_in_full(name):
    torch.manual_seed(0)
    ops, x = CpuBackend(name), torch.randn(2, 300)
    head = Linear(ops.pack_quantized(torch.randn(8200, 300)))
    whole, best = ops.linear(x, head), ops.best_logits(x, head, 3)
    assert all(map(torch.equal, best.topk(3), whole.topk(3)))
    assert (best != whole).float().mean() > 0.5
