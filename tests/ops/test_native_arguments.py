"""Whatever Python passes, the native module refuses it or stays inside its arrays."""

import random
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from foveal.ops import _native
from foveal.ops.cpu_backend import instruction_sets

NONE = _native.Activation.NONE
MARGIN = 4096
POISON = 0xFF  # reads as NaN, or as an index of -1


@pytest.fixture
def kernels(backend):
    return instruction_sets()[backend.name]


def ones(*shape):
    return np.ones(shape, np.float32)


def matrix(kernels, outputs, inputs, bits=16):
    packed = _native.Matrix(kernels, _native.Slabs(), outputs, inputs, bits)
    packed.write_rows(0, np.random.default_rng(0).standard_normal((outputs, inputs), np.float32), 1)
    return packed


def run(kernels, op, *arguments, rows, sequences=None, adapters=()):
    program = _native.Program(kernels)
    getattr(program, op)(*arguments)
    program.run(rows, sequences, adapters, 1)


def calls(kernels, dice):
    """For each entry point, a function of arrays and a valid set of them, with sizes between vectors'."""
    generator = np.random.default_rng(dice.getrandbits(32))
    rows, inputs, outputs = dice.choice([1, 2, 7]), dice.choice([1, 3, 17, 65]), dice.choice([1, 5, 33])
    dim, start, bits = dice.choice([2, 6, 18]), dice.choice([0, 15]), dice.choice([16, 8, 4])
    weight = matrix(kernels, outputs, inputs, bits)

    def floats(*shape):
        return generator.standard_normal(shape, np.float32)

    def norm(output, x, gain, bias):
        run(kernels, "norm", x, output, (gain, bias, 1e-6, True), rows=rows)

    def linear(output, x, bias, gain, up_bias, residual):
        adapter = _native.Adapter([(0, matrix(kernels, 3, inputs), matrix(kernels, outputs, 3))])
        fused = bias, (gain, None, 1e-6, False), NONE, weight, up_bias, residual, 0, -1
        run(kernels, "linear", x, output, weight, *fused, rows=rows, adapters=[(rows - 1, 1, adapter)])

    def attention(output, query, key, value, rotation):
        run(kernels, "attention", query, key, value, output, 2, [rows], [rows], rotation, rows=rows)

    def paged_attention(output, cache, qkv, rotation, gain):
        norm, sequences = (gain, None, 1e-6, False), _native.Sequences([start], [rows], [[1, 0]])
        arguments = qkv, output, cache, 2, 1, rotation, norm, norm
        run(kernels, "paged_attention", *arguments, rows=rows, sequences=sequences)

    def rotation(output, positions, frequencies, axes):
        _native.rotation(positions, frequencies, axes, output)

    def pack_and_read(output, source, indices):
        packed = _native.Matrix(kernels, _native.Slabs(), outputs, inputs, bits)
        packed.write_rows(0, source, 1)
        packed.read_rows(indices, output)

    x, y, heads, angles = (floats(rows, width) for width in (inputs, outputs, 2 * dim, dim))
    cache = np.zeros((2, kernels.head_page_bytes(dim)), np.uint8)
    positions, axes = generator.integers(0, 99, (3, rows)), generator.integers(0, 3, dim // 2)
    return {
        norm: [x, x, floats(inputs), floats(inputs)],
        linear: [y, x, floats(outputs), floats(inputs), floats(outputs), y],
        attention: [heads, heads, heads, heads, angles],
        paged_attention: [heads, cache, floats(rows, 4 * dim), angles, floats(dim)],
        rotation: [angles, positions, floats(dim // 2), axes],
        pack_and_read: [x, floats(outputs, inputs), generator.integers(0, outputs, rows)],
    }


class Fenced:
    """A copy of an array, in any layout, with poison around and between its elements."""

    def __init__(self, values, strides=None, misalignment=0):
        strides = strides or np.empty_like(values, order="C").strides
        reach = sum(abs(stride) * size for stride, size in zip(strides, values.shape, strict=True))
        self._memory = np.full(2 * (MARGIN + reach) + 8, POISON, np.uint8)
        offset = MARGIN + reach + -reach % 8 + misalignment
        self.array = np.ndarray(values.shape, values.dtype, self._memory, offset, strides)
        self.array[...] = values
        self._is_outside = np.ones(len(self._memory), bool)
        np.ndarray((*values.shape, values.itemsize), bool, self._is_outside, offset, (*strides, 1))[...] = 0

    def is_intact(self):
        return (self._memory[self._is_outside] == POISON).all()


def distorted(values, dice):
    kind = dice.choice(["size", "type", "rank", "alignment", "strides", "strides", "strides"])
    if kind == "size":
        shape, axis = list(values.shape), dice.randrange(values.ndim)
        shape[axis] = dice.choice([0, shape[axis] - 1, shape[axis] + 1])
        return Fenced(np.resize(values, shape))
    if kind == "type":
        return Fenced(abs(values).astype(dice.choice(["u1", "f2", "i4", "f8", ">f4"])))
    if kind == "rank":
        return Fenced(values[None] if values.ndim == 1 else values.ravel())
    if kind == "alignment":
        return Fenced(values, misalignment=dice.choice([1, 2]))
    item, row = values.itemsize, values.itemsize * values.shape[-1]
    within = dice.choice([item, item, item, -item, 0, 2 * item])
    between = dice.choice([row, -row, 0, item, row + 1, 2 * row + 4 * item, -2 * row - 4 * item])
    return Fenced(values, (between, within)[-values.ndim :])


def test_a_distorted_array_is_refused_or_gives_what_a_plain_copy_does(kernels):
    dice, outcomes = random.Random(0), Counter()
    for _ in range(120):
        for call, valid in calls(kernels, dice).items():
            fenced, victim = [Fenced(values) for values in valid], dice.randrange(len(valid))
            fenced[victim] = distorted(valid[victim], dice)
            plain = [each.array.copy() for each in fenced]
            try:
                call(*(each.array for each in fenced))
            except (TypeError, ValueError):
                outcomes[call.__name__, "refused"] += 1
            else:
                outcomes[call.__name__, "ran"] += 1
                call(*plain)
                assert np.isfinite(plain[0]).all()
                assert np.array_equal(fenced[0].array, plain[0]), (call.__name__, victim)
            assert all(each.is_intact() for each in fenced), (call.__name__, victim)
    assert len(outcomes) == 2 * 6
    assert min(outcomes.values()) >= 10


def test_layouts_that_a_kernel_cannot_write_or_read_are_refused_by_name(kernels):
    x, norm = ones(3, 4), (ones(4), None, 1e-6, False)
    for message, arguments in [
        ("output must have rows that do not overlap", (x, as_strided(ones(12), (3, 4), (0, 4)), norm)),
        ("output must have rows that do not overlap", (x, as_strided(ones(12), (3, 4), (12, 4)), norm)),
        ("input must have contiguous rows", (x[:, ::-1], ones(3, 4), norm)),
        ("input must be aligned", (Fenced(x, misalignment=1).array, ones(3, 4), norm)),
        ("weight must be aligned", (x, ones(3, 4), (Fenced(ones(4), misalignment=2).array, *norm[1:]))),
    ]:
        with pytest.raises(ValueError, match=message):
            run(kernels, "norm", *arguments, rows=3)
    for output in (np.ones((3, 4)), np.broadcast_to(x, (3, 4))):  # a copy would be filled in their place
        with pytest.raises(TypeError):
            run(kernels, "norm", x, output, norm, rows=3)


def test_numbers_that_would_overflow_or_leave_an_array_are_refused(kernels):
    x, weight, top = ones(2, 4), matrix(kernels, 4, 4), 2**63 - 1
    endless, wide = np.broadcast_to(ones(4), (2**40, 4)), ones(1, 8192)
    adapter = _native.Adapter([(0, weight, weight)])

    def linear(x=x, rows=2, adapters=()):
        arguments = x, ones(2, 4), weight, None, None, NONE, None, None, None, 0, -1
        run(kernels, "linear", *arguments, rows=rows, adapters=adapters)

    def attention(query=x, key=x, heads=2, lengths=([2], [2])):
        run(kernels, "attention", query, key, key, np.ones_like(query), heads, *lengths, None, rows=0)

    def paged(kv_heads=1, pages=((0,),), stride=None):
        cache = np.zeros((2, kernels.head_page_bytes(2)), np.uint8)
        cache = cache if stride is None else Fenced(cache, (stride(cache.shape[1]), 1)).array
        arguments = ones(2, 8), ones(2, 4), cache, 2, kv_heads, ones(2, 2), None, None
        sequences = pages and _native.Sequences([0], [2], pages)
        run(kernels, "paged_attention", *arguments, rows=2, sequences=sequences)

    linear(adapters=[(1, 1, adapter)])
    attention()
    paged(stride=lambda size: -size)
    for message, refused in {
        "2.31 rows": [lambda: linear(endless), lambda: attention(key=endless, lengths=([2], [2]))],
        "4096 heads": [lambda n=n: attention(wide, wide, n, ([1], [1])) for n in (-1, 0, 8192)],
        "empty or overruns": [lambda n=n: attention(lengths=([1, 1], [1, n])) for n in (-1, 0, 2, top)],
        "a query length and a key length": [lambda: attention(lengths=([1, 1], [2]))],
        "fewer rows": [lambda n=n: linear(rows=n) for n in (-1, 3, top)],
        "must ascend": [
            lambda rows=rows: linear(adapters=[(*rows, adapter)])
            for rows in [(-1, 1), (0, 0), (1, 2), (top, 1), (1, top), (1, -top)]
        ],
        "no such site": [lambda n=n: _native.Adapter([(n, weight, weight)]) for n in (-1, top)],
        "a scale needs an update": [
            lambda site=site, n=n: _native.Adapter(
                [(1, matrix(kernels, 2, 4), matrix(kernels, 4, 2))], [(site, np.ones(n, np.float32))]
            )
            for site, n in [(-1, 4), (0, 4), (top, 4), (1, 3), (1, 5)]
        ],
        "at most 1536": [lambda: _native.Adapter([(0, matrix(kernels, 1537, 4), matrix(kernels, 4, 1537))])],
        "overruns its pages": [
            lambda span=span: _native.Sequences(*span, [[0]])
            for span in [([-1], [1]), ([0], [0]), ([16], [1]), ([top], [top]), ([1], [-top])]
        ],
        "a start, a count and pages": [lambda: _native.Sequences([0, 0], [1, 1], [[0]])],
        "outside the cache": [lambda: paged(pages=[[0, 2**31 - 1]])],
        "cover the rows": [lambda: paged(pages=None)],
        "divide the query heads": [lambda n=n: paged(kv_heads=n) for n in (-1, 0, 3)],
        "do not overlap": [lambda: paged(stride=lambda size: size - 4)],
        "misaligned": [lambda: paged(stride=lambda size: size + 1)],
        "512 dimensions": [lambda n=n: kernels.head_page_bytes(n) for n in (-16, 0, 513)],
        "2.24 rows and columns": [lambda n=n: _native.Matrix.bytes(kernels, n, n, 16) for n in (-1, 0, top)],
        "outside the matrix": [lambda n=n: weight.write_rows(n, x, 1) for n in (-1, 3, top)],
        "threads must": [lambda n=n: weight.write_rows(0, x, n) for n in (-1, 0, 2**31 - 1)],
        "no such axis": [
            lambda n=n: _native.rotation(np.ones((1, 2), int), ones(2), np.array([0, n]), x) for n in (-1, 1)
        ],
    }.items():
        for call in refused:
            with pytest.raises(ValueError, match=message):
                call()
    with pytest.raises(TypeError):  # and not cut down to page 0
        _native.Sequences([0], [1], [[2**32]])


def test_matrices_of_another_instruction_set_are_refused():
    if len(sets := list(instruction_sets().values())) < 2:
        pytest.skip("this processor has one instruction set")
    ours, theirs = (matrix(kernels, 4, 4) for kernels in sets[:2])
    fused = None, None, NONE, None, None, None, 0, -1
    with pytest.raises(ValueError, match="packed alike"):
        _native.Adapter([(0, ours, theirs)])
    for weight, adapters in [(theirs, []), (ours, [(0, 1, _native.Adapter([(0, theirs, theirs)]))])]:
        with pytest.raises(ValueError, match="another instruction set"):
            run(sets[0], "linear", ones(1, 4), ones(1, 4), weight, *fused, rows=1, adapters=adapters)


def test_an_output_that_overwrites_the_axes_cannot_lead_outside_the_positions():
    axes, positions = np.zeros(4, np.int64), np.array([[3]])
    output = axes.view(np.float32)[None]
    _native.rotation(positions, ones(4), axes, output)
    assert output[0] == pytest.approx([np.cos(3)] * 4 + [np.sin(3)] * 4)


def test_a_program_keeps_its_arrays_and_matrices_for_as_long_as_it_lives(kernels):
    def record(program, output):
        x, bias, gain, residual = ones(2, 8), ones(4), ones(8), ones(2, 4)
        fused = bias, (gain, None, 1e-6, False), NONE, matrix(kernels, 4, 8), None, residual, -1, -1
        program.linear(x, output, matrix(kernels, 4, 8), *fused)
        return [weakref.ref(array) for array in (x, bias, gain, residual)]

    program, output = _native.Program(kernels), ones(2, 4)
    arrays = record(program, output)
    assert all(array() is not None for array in arrays)
    program.run(2, None, [], 1)  # a matrix that had gone would have been unmapped
    sums = np.random.default_rng(0).standard_normal((4, 8), np.float32).sum(1)
    assert output[1] == pytest.approx((sums + 1) * sums + 1, abs=1e-2)
    del program
    assert all(array() is None for array in arrays)


def test_a_run_keeps_adapters_that_its_caller_does_not(kernels):
    class MadeOnDemand:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return [(0, 1, _native.Adapter([(0, matrix(kernels, 2, 4), matrix(kernels, 4, 2))]))][index]

    fleeting, kept = ones(1, 4), ones(1, 4)
    for output, adapters in [(fleeting, MadeOnDemand()), (kept, list(MadeOnDemand()))]:
        arguments = ones(1, 4), output, matrix(kernels, 4, 4), None, None, NONE, None, None, None, 0, -1
        run(kernels, "linear", *arguments, rows=1, adapters=adapters)
    assert np.array_equal(fleeting, kept)


def test_a_program_cannot_grow_under_a_thread_that_runs_it(kernels):
    program, done = _native.Program(kernels), threading.Event()
    arguments = ones(256, 256), ones(256, 256), (ones(256), None, 1e-6, False)

    def keep_running():
        while not done.is_set():
            program.run(256, None, [], 1)

    def keep_growing():
        for _ in range(10**5):  # this thread has the GIL mostly while the other is inside a run
            program.norm(*arguments)

    for _ in range(100):
        program.norm(*arguments)
    (runner := threading.Thread(target=keep_running)).start()
    try:
        with pytest.raises(ValueError, match="while another thread runs it"):
            keep_growing()
    finally:
        done.set()
        runner.join()
    program.norm(*arguments)


def test_blocks_that_do_not_fit_their_arrays_are_refused():
    data, rows = np.zeros((3, 2 * 18), np.uint8), np.arange(2)
    given = {"type": "Q4_0", "data": data, "rows": rows, "offsets": None, "threads": 1}
    given |= {"codes": np.ones((2, 64), np.int8), "scales": ones(2, 4)}
    _native.unpack_ggml_blocks(**given)
    assert (given["codes"] == -8).all()
    faults = {
        "type": "Q9",
        "data": data[:, :35],
        "rows": rows + 2,
        "offsets": ones(2, 4),
        "scales": ones(2, 3),
    }
    for name, value in (faults | {"codes": np.ones((2, 63), np.int8)}).items():
        with pytest.raises(ValueError, match=r"must|no such|outside"):
            _native.unpack_ggml_blocks(**given | {name: value})


def test_a_rehearsal_times_every_task_and_gives_the_same_result(kernels):
    outputs, rehearsal = np.zeros((2, 1, 10 * kernels.columns), np.float32), _native.Rehearsal()
    weight = matrix(kernels, outputs.shape[2], 8)
    for output, own in zip(outputs, [None, rehearsal], strict=True):
        program = _native.Program(kernels)
        program.linear(ones(1, 8), output, weight, None, None, NONE, None, None, None, -1, -1)
        program.run(1, None, [], 5, own)
    assert outputs.all()
    assert np.array_equal(*outputs)
    assert [[len(times) for times in loop] for loop in rehearsal.loops] == [[3] * 5]
