"""Holds the native ops of recurrent, windowed and sparse layers to the torch ones, and to their own bits."""

from itertools import pairwise

import pytest
import torch

from foveal.core.step import StateSlots
from foveal.ops.backend import (
    AttentionKind,
    Batch,
    ConvolutionShape,
    DeltaRule,
    DeltaShape,
    Experts,
    Heads,
    Norm,
)
from foveal.ops.torch_backend import TorchBackend
from tests.support.threads import threads

reference = TorchBackend()


def norm_of(width):
    return Norm(1 + torch.randn(width) / 4, None, 1e-6, False)


def assert_right_however_cut(backend, run, cuts, tolerance):
    """`run` takes a back end and the places at which to cut the rows into steps."""
    whole = run(backend, ())
    torch.testing.assert_close(whole, run(reference, ()), atol=tolerance, rtol=0)
    for count, places in enumerate(cuts, 1):
        with threads(count):
            assert torch.equal(run(backend, places), whole), places


@pytest.mark.parametrize(
    ("dim", "kind"),
    [
        (512, {}),
        (20, {"window": 1}),
        (20, {"window": 130}),
        (20, {"window": 17, "sees_spans": True}),
        (24, {"gated": True, "unrotated": 18}),
        (24, {"adjacent_pairs": True, "unrotated": 4}),
        (20, {"keys_are_values": True, "value_norm": Norm(torch.ones(20), None, 1e-6, False)}),
    ],
)
def test_kinds_of_attention(backend, dim, kind):
    rows, heads, own, norms = 300, Heads(4, 2, dim), AttentionKind(**kind), (norm_of(dim), norm_of(dim))
    queries = 4 * dim * (1 + own.gated)
    qkv = torch.randn(rows, queries + dim * (2 if own.keys_are_values else 4))
    angles = torch.rand(rows, (dim - own.unrotated) // 2) * 6
    rotation, spans = torch.cat([angles.cos(), angles.sin()], 1), [(3, 9), (110, 190)]

    def run(ops, cuts):
        cache, outputs = ops.new_cache(19, heads), []
        for start, end in pairwise([0, *cuts, rows]):
            inside = [[span for span in spans if start <= span[0] and span[1] <= end]]
            batch = Batch(
                [start], [end - start], [range(18, -1, -1)], {None: rotation[start:end]}, spans=inside
            )
            outputs.append(ops.paged_attention(qkv[start:end], cache, heads, batch, *norms, own))
            sharing = AttentionKind(**kind, source=0)
            again = ops.paged_attention(
                qkv[start:end, :queries], cache, heads, batch, norms[0], None, sharing
            )
            assert torch.equal(again, outputs[-1])
        return torch.cat(outputs)

    assert_right_however_cut(
        backend, run, [(1, 9, 110, 190, 257), (100, *range(255, 300, 3)), (290, 299)], 2e-3
    )


def delta_rule(shape):
    heads = shape.value_heads
    rates = torch.logspace(-2, 2, heads)
    return DeltaRule(
        shape, torch.randn(shape.taps, shape.channels), rates, torch.randn(heads), norm_of(shape.value_dim)
    )


def apart(rows, shape):
    return rows[:, : -2 * shape.value_heads], rows[:, -2 * shape.value_heads :]


def delta_rows(rows, shape):
    return torch.randn(rows, shape.channels + shape.value_heads * (shape.value_dim + 2))


@pytest.mark.parametrize("shape", [(2, 6, 5, 70, 4), (1, 2, 128, 128, 4), (3, 3, 17, 3, 1)], ids=str)
def test_the_gated_delta_rule(backend, shape):
    rule, x = delta_rule(shape := DeltaShape(*shape)), delta_rows(75, shape)

    def run(ops, cuts):
        """Each step reads on past its cut, as it does with wrong drafts."""
        states, outputs, source = ops.new_states(2, shape), [], -1
        for start, end in pairwise([0, *cuts, 75]):
            rows, slots = x[start : end + 2], StateSlots(source, [(end, source := int(source == 0))])
            batch = Batch([start], [len(rows)], [range(5)], {}, states=[slots])
            outputs.append(ops.gated_delta(*apart(rows, shape), states, rule, batch)[: end - start])
        return torch.cat(outputs)

    assert_right_however_cut(backend, run, [range(1, 75), (2, 40), (33,)], 1e-3)
    torch.testing.assert_close(run(reference, (2, 40)), run(reference, ()))


@pytest.mark.parametrize(("channels", "count"), [(300, 3), (5, 2), (64, 16)])
def test_the_short_convolution(backend, channels, count):
    x, taps = torch.randn(40, 3 * channels), torch.randn(count, channels)

    def run(ops, cuts):
        states, outputs, source = ops.new_states(2, ConvolutionShape(channels, count)), [], -1
        for start, end in pairwise([0, *cuts, 40]):
            rows, slots = x[start : end + 2], StateSlots(source, [(end, source := int(source == 0))])
            batch = Batch([start], [len(rows)], [range(5)], {}, states=[slots])
            outputs.append(ops.short_convolution(rows, taps, states, batch)[: end - start])
        return torch.cat(outputs)

    assert_right_however_cut(backend, run, [range(1, 40), (2, 30)], 1e-4)
    torch.testing.assert_close(run(reference, (2, 30)), run(reference, ()))


@pytest.mark.parametrize(
    ("states", "start", "cause"),
    [
        ([], 0, "have states"),
        ([(-1, [])], 1, "needs a state"),
        ([(2, [])], 1, "outside the cache"),
        ([(-1, [(1, 2)])], 0, "outside the cache"),
        ([(-1, [(1, -1)])], 0, "negative"),
        ([(-1, [(4, 0)])], 0, "ascend"),
        ([(-1, [(2, 0), (1, 1)])], 0, "ascend"),
    ],
)
def test_wrong_state_slots_are_refused(backend, states, start, cause):
    rule, x = delta_rule(shape := DeltaShape(1, 1, 2, 2, 2)), delta_rows(3, shape)
    with pytest.raises(ValueError, match=cause):
        backend.gated_delta(
            *apart(x, shape),
            backend.new_states(2, shape),
            rule,
            Batch([start], [3], [[0]], {}, states=states),
        )


@pytest.mark.parametrize(("count", "chosen", "extras"), [(7, 3, True), (2, 2, False), (40, 1, False)])
def test_experts(backend, count, chosen, extras):
    rows, width, norm = 530, 37, norm_of(37)
    matrices = [
        tuple(torch.randn(shape) / 6 for shape in ((21, width), (21, width), (width, 21)))
        for _ in range(count)
    ]
    x, shared, residual = torch.randn(3, rows, width)
    scores, scales = torch.randn(rows, count + extras).round(decimals=1), torch.rand(count)  # with ties

    def run(ops, cuts):
        experts = Experts(ops.pack_experts(matrices), chosen, norm, "silu", scales if extras else None)
        parts = [slice(*pair) for pair in pairwise([0, *cuts, rows])]
        more = [(shared[part], residual[part]) if extras else (None, None) for part in parts]
        return torch.cat(
            [ops.moe(x[p], experts, scores[p], *own) for p, own in zip(parts, more, strict=True)]
        )

    assert_right_however_cut(backend, run, [(1, 2, 9), (300,), (529,)], 1e-3)


def test_an_expert_that_is_not_chosen_is_not_read(backend):
    sound, broken = (torch.ones(4, 4),) * 3, (torch.full((4, 4), torch.nan),) * 3
    experts = Experts(backend.pack_experts([sound, broken]), 1, norm_of(4), "silu")
    output = backend.moe(torch.ones(2, 4), experts, torch.eye(2), None, None)
    assert output.isfinite().all(dim=1).tolist() == [True, False]


def test_rowwise_arithmetic(backend):
    x, factor, residual = torch.randn(3, 5, 38) * 4
    every = {
        "norm": norm_of(38),
        "activation": "gelu",
        "factor": factor,
        "residual": residual,
        "scale": 0.7,
        "cap": 3,
    }
    for options in (every, *({name: value} for name, value in every.items())):
        torch.testing.assert_close(backend.rowwise(x, **options), reference.rowwise(x, **options))
    torch.testing.assert_close(backend.gate(x, "silu"), reference.gate(x, "silu"))
