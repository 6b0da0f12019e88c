"""The default form of a decoder's matrices: 12 bits, as a high and a low plane."""

import pytest
import torch

from foveal.ops.backend import Linear
from tests.support.threads import threads


def restored(ops, weight):
    return ops.embed(ops.pack_quantized(weight), torch.arange(len(weight)))


@pytest.mark.parametrize("shape", [(1, 1), (33, 17), (131, 600)])
def test_a_group_errs_by_no_more_than_its_finest_step_would(backend, shape):
    weight = torch.distributions.StudentT(2.0).sample(shape)
    for own, exact in zip(restored(backend, weight).split(256, 1), weight.split(256, 1), strict=True):
        step = exact.abs().amax(1, keepdim=True) / 2047
        finest = (exact / step).round() * step
        assert ((own - exact).norm(dim=1) <= (finest - exact).norm(dim=1) + step[:, 0] / 100).all()


def test_most_weights_of_a_bfloat16_checkpoint_are_exact(backend):
    weight = torch.randn(256, 512).bfloat16()
    assert (restored(backend, weight) == weight).float().mean() > 0.7


def test_a_row_is_the_same_in_any_batch_on_any_threads(backend):
    x, layer = torch.randn(100, 300), Linear(backend.pack_quantized(torch.randn(70, 300)))
    whole = backend.linear(x, layer)
    for rows in [1, 2, 7, 8, 9, 16, 33]:
        with threads(1 + rows % 3):
            assert torch.equal(torch.cat([backend.linear(part, layer) for part in x.split(rows)]), whole)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_zero_or_non_finite_row_spoils_no_other(backend, poison):
    weight = torch.randn(20, 300)
    weight[1] = 0
    weight[2, 299] = poison
    y = backend.linear(torch.randn(3, 300), Linear(backend.pack_quantized(weight)))
    assert (y[:, 1] == 0).all()
    assert y.isfinite().all(0).tolist() == [column != 2 for column in range(20)]
