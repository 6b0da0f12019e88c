import operator

import numpy as np
import pytest
import torch

from foveal.core.step import PAGE_TOKENS
from foveal.ops import _native
from foveal.ops.backend import AdapterRows, Batch, CaptureError, Heads, Linear, LowRank, Norm, RotaryTable
from foveal.ops.cpu_backend import instruction_sets
from tests.support.threads import threads

ROTARY = RotaryTable(torch.ones(4), torch.zeros(4, dtype=torch.int64))


def test_both_languages_agree_on_the_page_size():
    assert _native.PAGE_TOKENS == PAGE_TOKENS


def test_a_row_is_the_same_in_any_batch_on_any_threads(backend):
    x, layer = torch.randn(211, 300), Linear(backend.pack(torch.randn(70, 300)), torch.randn(70))
    options = {
        "norm": Norm(torch.randn(300), torch.randn(300), 1e-6, True),
        "activation": "gelu",
        "up": layer,
    }
    whole = backend.linear(x, layer, **options)
    for count, rows in [(1, 1), (2, 7), (3, 12), (7, 100)]:
        with threads(count):
            parts = [backend.linear(part, layer, **options) for part in x.split(rows)]
        assert torch.equal(torch.cat(parts), whole)


def test_narrow_weights_give_a_row_the_same_in_any_batch_on_any_threads(narrow):
    x, weight = torch.randn(211, 300), torch.randn(270, 300)
    whole = narrow.linear(x, Linear(narrow.pack_quantized(weight)))
    for rows in [*range(1, 14), 100]:  # widened in registers, and then through memory
        with threads(1 + rows % 3):
            layer = Linear(narrow.pack_quantized(weight))
            assert torch.equal(torch.cat([narrow.linear(part, layer) for part in x.split(rows)]), whole)


def test_parts_and_pieces_pack_as_the_whole_does(narrow, monkeypatch):
    weight, ids = torch.randn(400, 70), torch.arange(400)
    whole = narrow.embed(narrow.pack_quantized(weight), ids)
    monkeypatch.setattr("foveal.ops.cpu_packing._PACKED_AT_ONCE", 1)
    assert torch.equal(narrow.embed(narrow.pack_quantized(*weight.split([5, 260, 1, 134])), ids), whole)


def test_the_size_of_a_narrow_matrix(narrow, bits):
    multipliers, scales, gains = 8 / 32, 32 / 256, 16 / 128 if bits == 4 else 0
    assert 8 * narrow.quantized_bytes(1024, 2048) / (1024 * 2048) == bits + multipliers + scales + gains


def test_narrow_rows_that_would_leave_a_band_are_refused(backend):
    kernels = instruction_sets()[backend.name]
    with pytest.raises(ValueError, match="12, 8 or 4 bits"):
        _native.Matrix(kernels, _native.Slabs(), 200, 8, 5)
    matrix = _native.Matrix(kernels, _native.Slabs(), 200, 8, 4)
    for first, count in [(199, 1), (0, 127), (128, 128)]:
        with pytest.raises(ValueError, match=r"whole bands|outside the matrix"):
            matrix.write_rows(first, np.ones((count, 8), np.float32), 1)


def test_a_segment_is_the_same_beside_any_other_on_any_threads(backend):
    qkv = torch.randn(3, 400, 48)
    alone = backend.attention(*qkv[:, 101:], 2, [299], [299])
    with threads(5):
        assert torch.equal(backend.attention(*qkv, 2, [101, 299], [101, 299])[101:], alone)


@pytest.mark.parametrize("rows", [1, 30, 300])
def test_a_captured_function_equals_its_eager_self(backend, rows):
    heads = Heads(2, 1, 8)
    qkv, square = Linear(backend.pack(torch.randn(32, 16))), Linear(backend.pack(torch.randn(16, 16)))
    caches = [backend.new_cache(20, heads) for _ in range(3)]

    def forward(x, batch):
        for cache in caches:
            attended = backend.paged_attention(backend.linear(x, qkv), cache, heads, batch)
            x = backend.linear(backend.linear(attended, square), square, residual=x)
        return x

    x, batch = torch.randn(rows, 16), Batch.of({ROTARY: torch.randn(rows, 8)}, [0], [rows], [list(range(20))])
    assert torch.equal(backend.capture(forward, 16, [ROTARY])(x, batch), forward(x, batch))


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (operator.iadd, "add_"),
        (operator.mul, "mul"),
        (lambda x, y: torch.add(x, y, out=x), "torch.add"),
        (lambda x, y: torch.nn.functional.relu(x, inplace=True), "relu"),
        (lambda x, y: operator.setitem(x, 0, 1), "__setitem__"),
        (lambda x, y: x.data.zero_(), "data"),
        (lambda x, y: x.numpy().fill(0), "numpy"),
        (lambda x, y: torch.ones(x.shape), "rows that came from no other"),
    ],
)
def test_capture_refuses_work_that_it_could_not_replay(backend, work, named):
    layer = Linear(backend.pack(torch.randn(4, 4)))
    with pytest.raises(CaptureError, match=f"from op to op, but .*{named}"):
        backend.capture(
            lambda x, batch: backend.linear(work(x, backend.linear(x, layer)), layer), 4, [ROTARY]
        )
    assert backend.linear(torch.zeros(1, 4), layer).tolist() == [[0, 0, 0, 0]]


def test_shapes_that_would_leave_a_buffer_are_refused(backend):
    layer, x, heads = Linear(backend.pack(torch.randn(4, 8))), torch.randn(3, 8), Heads(2, 1, 2)
    cache = backend.new_cache(2, heads)

    def paged(start=0, count=3, pages=(0,), cache=cache, rotation_rows=3):
        backend.paged_attention(
            x, cache, heads, Batch([start], [count], [pages], {None: torch.ones(rotation_rows, 2)})
        )

    def adapted(shrink=(2, 8), expand=(4, 2), runs=1):
        adapter = backend.pack_adapter({0: LowRank(torch.ones(shrink), torch.ones(expand))})
        with backend.adapting([AdapterRows(0, 1, adapter)] * runs):
            backend.linear(x, Linear(layer.weight, site=0))

    paged()
    adapted()
    for message, call in [
        ("input must have the shape", lambda: backend.linear(x[:, :7], layer)),
        ("residual must have the shape", lambda: backend.linear(x, layer, residual=x[:2, :4])),
        ("wrong length", lambda: backend.linear(x, Linear(layer.weight, torch.ones(3)))),
        ("differ in shape", lambda: backend.linear(x, layer, up=Linear(backend.pack(torch.ones(3, 8))))),
        ("outside the matrix", lambda: backend.embed(layer.weight, torch.tensor([4]))),
        ("outside the matrix", lambda: backend.embed(layer.weight, torch.tensor([-1]))),
        ("overruns the rows", lambda: backend.attention(x, x, x, 2, [3], [4])),
        ("divide the width", lambda: backend.attention(x, x, x, 3, [3], [3])),
        ("at most 512", lambda: backend.attention(*torch.ones(3, 1, 514), 1, [1], [1])),
        ("does not fit", lambda: adapted(shrink=(2, 9))),
        ("agree on a rank", lambda: adapted(expand=(4, 3))),
        ("must ascend", lambda: adapted(runs=2)),
        ("overruns its pages", lambda: paged(start=14)),
        ("cover the rows", lambda: paged(count=4)),
        ("outside the cache", lambda: paged(pages=(2,))),
        ("negative", lambda: paged(pages=(-1,))),
        ("cache must have the shape", lambda: paged(cache=np.zeros((2, 64), np.uint8))),
        ("rotation must have the shape", lambda: paged(rotation_rows=2)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
