"""Holds every op of every back end to the torch one.

Tolerances come from the format. Rounding a group of n numbers at a norm of 46,300 moves each by
1 / sqrt(12) on average, so a dot product errs by about |a||b| * sqrt(2 / 12) / 46,300 = 9e-6 |a||b|,
or 1.3e-5 |a||b| where one element reaches 32,767 first. ROUNDING is six such deviations.
A GPU's floats round both operands and the result, each by up to half of their `eps`.
"""

import pytest
import torch

from foveal.ops.backend import AdapterRows, Batch, Heads, Linear, LowRank, Norm, RotaryTable
from foveal.ops.cpu_backend import CpuBackend
from foveal.ops.torch_backend import TorchBackend
from tests.support.threads import threads

ROUNDING = 8e-5
reference = TorchBackend()


def eps(ops):
    return torch.finfo(ops.dtype).eps


def rounding(ops):
    return max(ROUNDING, 1.5 * eps(ops))


def assert_close(ops, actual, expected, tolerance):
    tolerance = max(tolerance, 2 * eps(ops))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def normal(*shape):
    return torch.randn(shape)


def heavy_tailed(*shape):
    x = torch.distributions.StudentT(2.0).sample(shape)
    x[..., shape[-1] // 2] *= 300
    return x


def all_equal(*shape):
    """Parallel rows, where Cauchy-Schwarz is tight and sums come nearest to overflow."""
    return torch.ones(shape)


def two_spikes(*shape):
    """Both halves of one multiply-add at the largest int16."""
    x = torch.zeros(shape)
    x[..., :2] = -1
    return x


VALUES = [normal, heavy_tailed, all_equal, two_spikes]


def some_norm(width, centered=False):
    return Norm(1 + normal(width) / 4, normal(width) if centered else None, 1e-5, centered)


def table(dim, axes=1):
    return RotaryTable(1e4 ** -(torch.arange(dim // 2) / (dim // 2)), torch.arange(dim // 2) % axes)


def assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    excess = (actual - expected).abs() - bound
    assert (excess <= 0).all(), f"exceeds its bound by {excess.max()}"


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (1, 33, 17), (5, 7, 255), (13, 65, 256), (97, 31, 257), (200, 100, 588), (7, 40, 18944)],
)
def test_linear(ops, values, rows, outputs, inputs):
    x, weight = values(rows, inputs), values(outputs, inputs)
    expected = (x.double() @ weight.double().T).float()
    bound = rounding(ops) * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert_within(reference.linear(x, Linear(weight)), expected, bound)
    # Equal elements all round the same way, so their errors add up: each is 0.5 in 46,300 / sqrt(256).
    aligned = 2 * 0.5 * 16 / 46300 / ROUNDING if values is all_equal else 1
    assert_within(ops.linear(x, Linear(ops.pack(weight))), expected, bound * aligned)


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_with_everything_fused(ops, activation, centered, gated):
    x, residual, norm = normal(15, 150)[:, 3:78] + 2, normal(15, 41), some_norm(75, centered)
    weights, biases = normal(2, 41, 75) / 8, normal(2, 41)

    def run(each):
        layer, up = (Linear(each.pack(weight), bias) for weight, bias in zip(weights, biases, strict=True))
        return each.linear(
            x, layer, norm=norm, activation=activation, up=up if gated else None, residual=residual
        )

    normed = reference.norm(x, norm)
    errors = rounding(ops) * normed.norm(dim=1)[None, :, None] * weights.norm(dim=2)[:, None]
    gate, up = (normed @ weights.mT + biases[:, None]).abs()
    slope = 1.13  # the steepest of the activations
    bound = slope * errors[0] * up + errors[1] * gate if gated else slope * errors[0]
    expected = run(reference)
    assert_within(run(ops), expected, bound + eps(ops) * (expected.abs() + residual.abs()))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "quick_gelu"])
def test_activations_over_their_whole_range(ops, activation):
    inputs = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e4, -90, 90, 1e4])])

    def run(each):  # through the bias, which is not rounded
        layer = Linear(each.pack(torch.zeros(len(inputs), 1)), inputs)
        return each.linear(torch.zeros(1, 1), layer, activation=activation)

    assert_close(ops, run(ops), run(reference), 1e-6)


@pytest.mark.parametrize("rank", [1, 16, 40, 300])
def test_linear_with_adapters_on_some_rows(ops, rank):
    x, weights = normal(130, 300), normal(2, 45, 300) / 17
    adapters = [
        {site: LowRank(normal(size, 300) / 17, normal(45, size) / size**0.5) for site in sites}
        for size, sites in [(rank, [0, 2]), (3, [2, 7])]
    ]

    def run(each, x, runs):
        gate, up = (
            Linear(each.pack(weight), site=site) for weight, site in zip(weights, [0, 2], strict=True)
        )
        with each.adapting(
            [AdapterRows(first, length, each.pack_adapter(adapters[i])) for first, length, i in runs]
        ):
            return each.linear(x, gate, activation="silu", up=up)

    runs = [(1, 1, 0), (2, 9, 1), (20, 85, 0), (110, 999, 1)]
    actual = run(ops, x, runs)
    assert_close_overall(ops, actual, run(reference, x, runs))
    if isinstance(ops, CpuBackend):
        assert torch.equal(actual[11:20], run(ops, x[11:20], []))
        assert torch.equal(actual[70:73], run(ops, x[70:73], [(0, 3, 0)]))


def test_an_adapters_scale_covers_the_weight_and_its_update_but_not_the_bias(ops):
    x, weight, bias = normal(20, 300), normal(45, 300) / 17, normal(45)
    update = LowRank(normal(4, 300) / 17, normal(45, 4) / 2, 1 + normal(45) / 3)
    adapted = (weight + update.expand @ update.shrink) * update.scale[:, None]
    expected = torch.cat([x[:3] @ weight.T, x[3:16] @ adapted.T, x[16:] @ weight.T]) + bias
    for each in (ops, reference):
        with each.adapting([AdapterRows(3, 13, each.pack_adapter({0: update}))]):
            assert_close_overall(ops, each.linear(x, Linear(each.pack(weight), bias, 0)), expected)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_linear_at_the_ends_of_the_float_range(backend, scale):
    x, weight = normal(3, 70), normal(9, 70)
    bound = ROUNDING * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert_within(backend.linear(x * scale, Linear(backend.pack(weight))) / scale, x @ weight.T, bound)


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_zero_row_gives_zero_and_a_non_finite_row_nan(backend, poison):
    x, layer = normal(4, 300), Linear(backend.pack(normal(20, 300)))
    x[1] = x[3] = 0
    x[2, 299] = x[3, 0] = poison
    y = backend.linear(x, layer)
    assert torch.equal(y[:1], backend.linear(x[:1], layer))
    assert (y[1] == 0).all()
    assert y[2:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("values", VALUES)
def test_embed(ops, dtype, values):
    weight, ids = values(37, 301).to(dtype), torch.tensor([36, 0, 5, 5])
    expected = reference.embed(reference.pack(weight), ids)
    assert_within(
        ops.embed(ops.pack(weight), ids),
        expected,
        expected.norm(dim=1, keepdim=True) * max(1 / 65000, eps(ops)),
    )


@pytest.mark.parametrize("values", [normal, heavy_tailed, two_spikes])
@pytest.mark.parametrize("width", [3, 16, 77, 3584])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(ops, values, width, centered):
    x, norm = values(5, width), some_norm(width, centered)
    assert_close(ops, ops.norm(x, norm), reference.norm(x, norm), 1e-5)


def test_rotation_at_any_position(ops):
    positions = torch.randint(0, 5_000_000, (3, 50))
    expected = reference.rotation(positions, table(20, 3))
    torch.testing.assert_close(ops.rotation(positions, table(20, 3)), expected, atol=1e-6, rtol=0)


def test_taking_and_adding_rows(backend):
    x, rows, values = normal(5, 3), torch.tensor([4, 1]), normal(2, 3)
    added = backend.add_rows(x, rows, values)
    assert torch.equal(backend.take_rows(added, rows), x[rows] + values)
    assert torch.equal(added[[0, 2, 3]], x[[0, 2, 3]])


def rounding_up(rows, width):
    """Beside each block's peak, weights just over half a 4-bit step, which rounding lengthens most."""
    is_peak = (torch.arange(width) // 2 + torch.arange(rows)[:, None]) % 32 == 0  # so that no input is quiet
    return torch.where(is_peak, 1, 0.55 / 8)


NARROW_SHAPES = [(1, 1), (33, 17), (7, 255), (129, 65), (31, 257), (300, 588), (40, 18944)]


def restored(ops, packed):
    return ops.embed(packed, torch.arange(packed.outputs))


@pytest.mark.parametrize("values", [*VALUES, rounding_up])
@pytest.mark.parametrize(("outputs", "inputs"), NARROW_SHAPES)
def test_narrow_weights_lie_within_half_a_step(narrow, bits, values, outputs, inputs):
    """At 4 bits a block may be clipped, but only where its error as a whole is the less for it."""
    weight = values(outputs, inputs)
    errors, top = restored(narrow, narrow.pack_quantized(weight)) - weight, 2 ** (bits - 1) - 1

    def patches(x):  # [rows, spans, 32, 2]: the blocks run along the third axis
        x = torch.nn.functional.pad(x, (0, -inputs % 64))
        return [patch.unflatten(1, (-1, 32, 2)) for band in x.split(128) for patch in band.split(256, dim=1)]

    def peak(x):
        return x.abs().amax((1, 2, 3), keepdim=True)

    for exact, error, used in zip(*map(patches, (weight, errors, torch.ones_like(weight))), strict=True):
        length = exact.square().sum((1, 2, 3), keepdim=True).sqrt()
        int16_step = torch.maximum(length / 46300, peak(exact) / 32767).clamp(min=1e-30)
        least_gain = most_gain = 1
        if bits == 4:
            energy = (exact / int16_step).round().square().sum(0)
            gain = (16 * (energy * used[0].sum() / energy.sum()).sqrt()).nan_to_num(16)
            least_gain, most_gain = (gain - 0.51).clamp(1, 16), (gain + 0.51).clamp(1, 16)
        reach = (exact.abs() + int16_step / 2) / least_gain
        unit = torch.maximum(2 * int16_step, peak(reach) / top / 127)  # what a multiplier counts
        bound = (reach.amax(2, keepdim=True) / top + unit + int16_step) / 2
        if bits == 4:
            error = (error / most_gain).square().mean(2, keepdim=True).sqrt()
        assert (error.abs() <= bound).all()


def test_four_bits_beat_any_fixed_step_on_normal_weights(backend):
    ops, weight = CpuBackend(backend.name, "int4"), normal(256, 1024)
    steps = torch.linspace(0.2, 0.5, 16)
    fixed = min(((weight / step).round().clamp(-8, 7) * step - weight).norm() for step in steps)
    assert (restored(ops, ops.pack_quantized(weight)) - weight).norm() < 0.85 * fixed


def test_four_bits_keep_an_input_whose_weights_are_all_small(backend):
    ops, weight = CpuBackend(backend.name, "int4"), normal(256, 512)
    weight[:, 77] /= 16  # one step for all would round these to zero
    error = restored(ops, ops.pack_quantized(weight)) - weight
    assert error[:, 77].norm() < 0.15 * weight[:, 77].norm()


@pytest.mark.parametrize("values", [*VALUES, rounding_up])
@pytest.mark.parametrize(("outputs", "inputs"), NARROW_SHAPES)
def test_linear_with_narrow_weights(narrow, values, outputs, inputs):
    """Only activations are rounded further. The last rows are the weights' own, so nearest to overflow."""
    packed = narrow.pack_quantized(values(outputs, inputs))
    weight = restored(narrow, packed)
    for x in (values(3, inputs), torch.cat([values(13, inputs), weight[:5]])):
        # Weights on a grid can all round one way, so this takes the worst case: 0.5 in each of 256.
        bound = 0.5 * 16 / 32767 * x.norm(dim=1)[:, None] * weight.norm(dim=1)
        assert_within(narrow.linear(x, Linear(packed)), (x.double() @ weight.double().T).float(), bound)


def test_narrow_weights_with_everything_fused_and_an_adapter(narrow):
    x, residual, norm, bias = normal(30, 300), normal(30, 45), some_norm(300), normal(45)
    packed = [narrow.pack_quantized(normal(45, 300) / 17) for _ in range(2)]
    updates = {site: LowRank(normal(8, 300) / 17, normal(45, 8) / 3) for site in range(2)}

    def run(ops, weights):
        gate, up = (Linear(weight, bias, site) for site, weight in enumerate(weights))
        with ops.adapting([AdapterRows(2, 17, ops.pack_adapter(updates))]):
            return ops.linear(x, gate, norm=norm, activation="silu", up=up, residual=residual)

    assert_close_overall(
        narrow, run(narrow, packed), run(reference, [restored(narrow, one) for one in packed])
    )


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_zero_or_non_finite_narrow_row_spoils_no_other(narrow, poison):
    weight = normal(20, 300)
    weight[1], weight[2, 299] = 0, poison
    y = narrow.linear(normal(3, 300), Linear(narrow.pack_quantized(weight)))
    assert (y[:, 1] == 0).all()
    assert y.isfinite().all(0).tolist() == [column != 2 for column in range(20)]


@pytest.mark.parametrize("values", [normal, heavy_tailed])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 130), (70, 65, 64), (257, 9, 17)])
def test_linear_with_a_gpus_int8_weights(cuda_int8, values, rows, outputs, inputs):
    x, exact, bias = values(rows, inputs), values(outputs, inputs), normal(outputs)
    exact[1:2] = 0
    packed = cuda_int8.pack_quantized(*exact.split(20))
    weight = packed.rows(torch.arange(outputs, device=cuda_int8.device)).cpu()
    for error, group in zip((weight - exact).split(64, dim=1), exact.split(64, dim=1), strict=True):
        assert (error.abs() <= group.abs().amax(dim=1, keepdim=True) / 253.9).all()
    assert packed.values.nbytes + packed.scales.nbytes == cuda_int8.quantized_bytes(outputs, inputs)
    assert_close(cuda_int8, cuda_int8.embed(packed, torch.arange(outputs).flip(0)), weight.flip(0), 0)
    bound = rounding(cuda_int8) * (x.norm(dim=1)[:, None] * weight.norm(dim=1) + bias.abs())
    assert_within(cuda_int8.linear(x, Linear(packed, bias)), x @ weight.T + bias, bound)


def attention_bound(ops, query, key, value, dim):
    """A score that errs by e moves the output by at most 2e max|v|; rounding p and v adds 5e-4 max|v|."""
    longest = [x.reshape(-1, dim).norm(dim=1).max() for x in (query, key)]
    return (
        2 * rounding(ops) * longest[0] * longest[1] / dim**0.5 + max(5e-4, 2 * eps(ops))
    ) * value.abs().max()


def assert_close_overall(ops, actual, expected):
    """The worst-case bound is loose for random inputs, so also hold them to the usual error."""
    assert (actual - expected).norm() < max(4e-4, 3 * eps(ops)) * expected.norm()


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize(
    ("heads", "dim", "query_lengths", "key_lengths"),
    [
        (1, 2, [1], [1]),
        (3, 72, [13, 100, 1], [13, 100, 1]),
        (2, 64, [513], [513]),
        (2, 128, [64, 64], [7, 300]),
        (1, 256, [17], [17]),
        (2, 5, [3], [257]),
    ],
)
def test_attention(ops, values, heads, dim, query_lengths, key_lengths):
    scoring = values if values in (all_equal, two_spikes) else normal
    query, key = (scoring(sum(lengths), heads * dim) for lengths in (query_lengths, key_lengths))
    value = values(sum(key_lengths), heads * dim)
    rotation = None
    if query_lengths == key_lengths and values is normal:
        rotation = reference.rotation(torch.randint(0, 40, (2, len(query))), table(dim, 2))
    actual, expected = (
        each.attention(query, key, value, heads, query_lengths, key_lengths, rotation)
        for each in (ops, reference)
    )
    assert_within(actual, expected, attention_bound(ops, query, key, value, dim))
    assert_close_overall(ops, actual, expected)


def test_attention_with_scores_far_apart(ops):
    query, value = 30 * normal(300, 32), normal(300, 32)  # each query's own key wins by thousands
    actual = ops.attention(query, query, value, 1, [300], [300])
    assert_close_overall(ops, actual, reference.attention(query, query, value, 1, [300], [300]))


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_in_attention_stays_in_its_segment(ops, poisoned):
    qkv = normal(3, 40, 16)
    clean = ops.attention(*qkv, 1, [20, 20], [20, 20])
    qkv[poisoned, 25, 3] = float("nan")
    output = ops.attention(*qkv, 1, [20, 20], [20, 20])
    assert torch.equal(output[:20], clean[:20])
    assert output[25].isnan().any()


def run_paged(ops, qkv, heads, steps, norms=(None, None)):
    """`qkv` has an entry for each sequence, and `steps` the tokens that each brings in each step."""
    order = torch.randperm(64, generator=torch.Generator().manual_seed(1)).tolist()
    pages = [order[i :: len(qkv)] for i in range(len(qkv))]
    cache = ops.new_cache(64, heads)
    cache[:] = 255 if isinstance(ops, CpuBackend) else float("nan")  # whatever an earlier request left
    outputs, done = [[] for _ in qkv], [0] * len(qkv)
    for counts in steps:
        live = [i for i, count in enumerate(counts) if count]
        positions = torch.cat([torch.arange(done[i], done[i] + counts[i]) for i in live])[None]
        rotation = ops.rotation(positions, table(heads.dim))
        batch = Batch(
            [done[i] for i in live], [counts[i] for i in live], [pages[i] for i in live], {None: rotation}
        )
        rows = torch.cat([qkv[i][done[i] : done[i] + counts[i]] for i in live])
        output = ops.paged_attention(rows, cache, heads, batch, *norms)
        for i, part in zip(live, output.split(batch.counts), strict=True):
            outputs[i].append(part)
            done[i] += counts[i]
    return torch.cat([torch.cat(parts) for parts in outputs])


INTERPRETED = [
    (normal, Heads(1, 1, 2), False),
    (heavy_tailed, Heads(7, 1, 24), True),
    (normal, Heads(4, 4, 128), True),
]


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 2), Heads(9, 3, 64), Heads(7, 1, 24), Heads(4, 4, 128)], ids=str
)
@pytest.mark.parametrize("normed", [False, True])
def test_paged_attention(ops, values, heads, normed):
    steps = [(131, 1), (1, 17), (0, 150), (167, 131), (1, 1)]
    if ops.name == "triton" and ops.device.type == "cpu":
        if (values, heads, normed) not in INTERPRETED:
            pytest.skip("the interpreter is slow, so it takes a few of the cases")
        steps = [(126, 131), (3, 1), (1, 1)]  # in the second, a split begins within a tile
    scoring = values if values in (all_equal, two_spikes) else normal
    query = scoring(2, 300, heads.query * heads.dim)
    key, value = (make(2, 300, heads.key_value * heads.dim) for make in (scoring, values))
    qkv = torch.cat([query, key, value], dim=2)
    norms = (some_norm(heads.dim), some_norm(heads.dim)) if normed else (None, None)
    actual, expected = (run_paged(each, qkv, heads, steps, norms) for each in (ops, reference))
    if normed:
        query, key = (
            reference.norm(x.reshape(-1, heads.dim), n) for x, n in zip((query, key), norms, strict=True)
        )
    assert_within(actual, expected, attention_bound(ops, query, key, value, heads.dim))
    assert_close_overall(ops, actual, expected)


@pytest.mark.parametrize("chunk", [1, 5, 16, 127])
def test_paged_attention_is_the_same_in_any_chunks(backend, chunk):
    heads = Heads(6, 2, 40)
    qkv = heavy_tailed(1, 270, 400)
    steps = [(min(chunk, 270 - start),) for start in range(0, 270, chunk)]
    assert torch.equal(run_paged(backend, qkv, heads, steps), run_paged(backend, qkv, heads, [(270,)]))


@pytest.mark.parametrize("count", [2, 7])
def test_paged_attention_is_the_same_when_threads_share_a_long_context(backend, count):
    heads, qkv = Heads(14, 2, 40), heavy_tailed(2, 500, 720)
    whole = run_paged(backend, qkv, heads, [(500, 130)])
    with threads(count):
        steps = [(370, 126), (1, 1), (30, 2), (1, 0), (60, 1), (37, 0), (1, 0)]
        assert torch.equal(run_paged(backend, qkv, heads, steps), whole)
