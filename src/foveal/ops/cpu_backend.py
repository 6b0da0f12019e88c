"""The native CPU back end: int16 kernels whose results no batch, chunk or thread count changes."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

# After torch, so that the kernels bind to the OpenMP runtime that torch has loaded.
from foveal.ops import _native
from foveal.ops.backend import (
    CAUSAL,
    Activation,
    AdapterRows,
    AttentionKind,
    Backend,
    Batch,
    DeltaRule,
    DeltaShape,
    Experts,
    Forward,
    Heads,
    Linear,
    LowRank,
    Norm,
    Role,
    RotaryTable,
    StateShape,
)
from foveal.ops.coded import Form, Matrix
from foveal.ops.cpu_modes import Array, Eager, Recorder
from foveal.ops.cpu_packing import PackedMatrix, Packer

# Beyond this many rows the kernels dwarf the cost of calling them one by one.
_CAPTURED_ROWS = 256
_PIECE_PRODUCTS = (
    1 << 32
)  # a thread's multiplications between two chances to pause: some tens of milliseconds


def instruction_sets() -> dict[str, _native.InstructionSet]:
    """Those that this processor runs, the best first."""
    return {kernels.name: kernels for kernels in _native.supported_instruction_sets()}


class CpuBackend(Backend):
    device = torch.device("cpu")
    dtype = torch.float32
    weight_bytes = 2

    def __init__(self, instruction_set: str, quantization: str | None = None) -> None:
        self.name = instruction_set
        self._attends_in_bytes = quantization == "w8a8"
        self._kernels = instruction_sets()[instruction_set]
        self._mode = Eager(self._kernels)
        self._packer = Packer(self._kernels, self._mode.pool, quantization)

    def pack(self, *parts: Tensor) -> PackedMatrix:
        return self.pack_as("plain", *parts)

    def pack_quantized(self, *parts: Tensor) -> PackedMatrix:
        return self.pack_as("quantized", *parts)

    def pack_as(self, role: Role, *parts: Matrix) -> PackedMatrix:
        return self._packer.pack(role, parts)

    def bytes_as(self, role: Role, outputs: int, inputs: int, form: Form | None) -> int:
        return self._packer.bytes_of(role, outputs, inputs, form)

    def quantized_bytes(self, outputs: int, inputs: int) -> int:
        return self.bytes_as("quantized", outputs, inputs, None)

    def pack_experts(self, experts: Iterable[tuple[Matrix, Matrix, Matrix]]) -> _native.Experts:
        packed = super().pack_experts(experts)
        return _native.Experts([(gate.native, up.native, down.native) for gate, up, down in packed])

    def pack_adapter(self, updates: Mapping[int, LowRank]) -> _native.Adapter:
        packer = Packer(
            self._kernels, self._mode.pool
        )  # with slabs of its own, which go when the adapter does
        factors = [
            (site, packer.pack("plain", [shrink]).native, packer.pack("plain", [expand]).native)
            for site, (shrink, expand, _) in updates.items()
        ]
        scales = [(site, scale.numpy()) for site, (_, _, scale) in updates.items() if scale is not None]
        return _native.Adapter(factors, scales)

    def measure_limits(self) -> tuple[int, float, float]:
        """The threads, and their peak rates: int16 operations, and bytes read from memory."""
        threads = torch.get_num_threads()
        return threads, *_native.measure_limits(self._kernels, threads)

    def new_cache(self, pages: int, heads: Heads) -> Array:
        return torch.empty(pages, self.page_bytes(heads), dtype=torch.uint8).numpy()

    def page_bytes(self, heads: Heads) -> int:
        return heads.key_value * self._kernels.head_page_bytes(heads.dim)

    def new_states(self, slots: int, shape: StateShape) -> Array:
        return np.empty((slots, _state_floats(shape)), np.float32)

    def state_bytes(self, shape: StateShape) -> int:
        return _state_floats(shape) * torch.float32.itemsize

    def embed(self, table: PackedMatrix, ids: Tensor) -> Tensor:
        indices = ids.numpy()
        output = np.empty((len(indices), table.inputs), np.float32)
        table.native.read_rows(indices, output)
        return torch.from_numpy(output)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        mode = self._mode
        program, output = mode.program(), mode.new_rows(*x.shape)
        program.norm(mode.read(x), output, _norm_arguments(norm))
        mode.run(program, len(x))
        return mode.result(output)

    def rowwise(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        factor: Tensor | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Tensor:
        mode = self._mode
        program, output = mode.program(), mode.new_rows(*x.shape)
        operands = self._read(factor), self._read(residual)
        program.rowwise(mode.read(x), output, _optional_norm(norm), _named(activation), *operands, scale, cap)
        mode.run(program, len(x))
        return mode.result(output)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        mode, (gates, ups) = self._mode, np.hsplit(self._mode.read(x), 2)
        program, output = mode.program(), mode.new_rows(len(x), ups.shape[1])
        program.rowwise(gates, output, None, _named(activation), ups, None, 1.0, 0.0)
        mode.run(program, len(x))
        return mode.result(output)

    def _read(self, x: Tensor | None) -> Array | None:
        return None if x is None else self._mode.read(x)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        up: Linear | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        mode = self._mode
        inputs, output = mode.read(x), mode.new_rows(len(x), layer.weight.outputs)
        residuals = self._read(residual)
        for rows in self._pieces(len(x), layer.weight.inputs * layer.weight.outputs * (2 if up else 1)):
            program = mode.program()
            program.linear(
                inputs[rows],
                output[rows],
                layer.weight.native,
                _vector(layer.bias),
                _optional_norm(norm),
                _named(activation),
                up.weight.native if up else None,
                _vector(up.bias) if up else None,
                None if residuals is None else residuals[rows],
                layer.site,
                up.site if up else -1,
            )
            mode.run(program, len(output[rows]), adapted=_from_row(rows.start or 0, self._adapted))
        return mode.result(output)

    def best_logits(self, x: Tensor, head: Linear, count: int) -> Tensor:
        if self._adapted or head.bias is not None:
            return self.linear(x, head)
        mode = self._mode
        program, output = mode.program(), mode.new_rows(len(x), head.weight.outputs)
        program.head(mode.read(x), output, head.weight.native, count)
        mode.run(program, len(x))
        return mode.result(output)

    def rotation(self, positions: Tensor, table: RotaryTable) -> Tensor:
        places, frequencies = positions.numpy(), table.frequencies.numpy()
        output = np.empty((places.shape[1], 2 * len(frequencies)), np.float32)
        _native.rotation(places, frequencies, table.axes.numpy(), output)
        return torch.from_numpy(output)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        heads: int,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        rotation: Tensor | None = None,
    ) -> Tensor:
        mode = self._mode
        arrays = [*map(mode.read, (query, key, value)), mode.new_rows(*query.shape)]
        angles, dim = self._read(rotation), query.shape[1] // heads
        for piece in self._pieces(heads, 2 * dim * sum(map(operator.mul, query_lengths, key_lengths))):
            columns = slice(piece.start and piece.start * dim, piece.stop and piece.stop * dim)
            queries, keys, values, output = (array[:, columns] for array in arrays)
            program = mode.program()
            program.attention(
                queries,
                keys,
                values,
                output,
                len(range(heads)[piece]),
                query_lengths,
                key_lengths,
                angles,
                self._attends_in_bytes,
            )
            mode.run(program, len(query))
        return mode.result(arrays[-1])

    def _pieces(self, count: int, products_each: int) -> Iterator[slice]:
        """Even slices of an op's rows or heads, where its caller may want to pause between them."""
        most = _PIECE_PRODUCTS * torch.get_num_threads()
        pieces = min(count, -(-count * products_each // most)) if self._pause else 1
        for index in range(max(1, pieces)):
            self._may_pause()
            yield slice(count * index // pieces, count * (index + 1) // pieces) if pieces > 1 else slice(None)

    def paged_attention(
        self,
        qkv: Tensor,
        cache: Array,
        heads: Heads,
        batch: Batch,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        kind: AttentionKind = CAUSAL,
    ) -> Tensor:
        mode = self._mode
        program, output = mode.program(), mode.new_rows(len(qkv), heads.query * heads.dim)
        program.paged_attention(
            mode.read(qkv),
            output,
            cache,
            heads.query,
            heads.key_value,
            mode.read(*batch.rotations.values()),
            _optional_norm(query_norm),
            _optional_norm(key_norm),
            _optional_norm(kind.value_norm),
            _native.AttentionKind(
                window=kind.window,
                unrotated=kind.unrotated,
                adjacent_pairs=kind.adjacent_pairs,
                gated=kind.gated,
                shared=kind.source is not None,
                keys_are_values=kind.keys_are_values,
                sees_spans=kind.sees_spans,
            ),
        )
        mode.run(program, len(qkv), batch)
        return mode.result(output)

    def gated_delta(self, x: Tensor, steps: Tensor, states: Array, rule: DeltaRule, batch: Batch) -> Tensor:
        mode, shape = self._mode, _native.DeltaShape(*rule.shape)
        program, output = mode.program(), mode.new_rows(len(x), rule.shape.value_heads * rule.shape.value_dim)
        weights = rule.filter.numpy(), rule.rates.numpy(), rule.step_biases.numpy()
        program.gated_delta(
            mode.read(x), mode.read(steps), output, states, shape, *weights, _norm_arguments(rule.norm)
        )
        mode.run(program, len(x), batch)
        return mode.result(output)

    def short_convolution(self, x: Tensor, taps: Tensor, states: Array, batch: Batch) -> Tensor:
        mode = self._mode
        program, output = mode.program(), mode.new_rows(len(x), taps.shape[1])
        program.short_convolution(mode.read(x), output, states, taps.numpy())
        mode.run(program, len(x), batch)
        return mode.result(output)

    def moe(
        self, x: Tensor, experts: Experts, scores: Tensor, shared: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        mode = self._mode
        program, output = mode.program(), mode.new_rows(*x.shape)
        program.experts(
            mode.read(x),
            output,
            mode.read(scores),
            experts.weights,
            experts.chosen,
            _norm_arguments(experts.norm),
            _named(experts.activation),
            _vector(experts.scales),
            self._read(shared),
            self._read(residual),
        )
        mode.run(program, len(x))
        return mode.result(output)

    def capture(
        self, forward: Forward, width: int, tables: Sequence[RotaryTable], input_widths: Sequence[int] = ()
    ) -> Forward:
        """Records `forward` once; a step then replays it as one native call, without the GIL."""
        recorder = Recorder(self._kernels)
        inputs = recorder.new_rows(_CAPTURED_ROWS, width)
        rotations = {table: recorder.new_rows(_CAPTURED_ROWS, table.dim) for table in tables}
        layer_inputs = [recorder.new_rows(_CAPTURED_ROWS, size) for size in input_widths]
        # Held until the end, so that no op's result takes their buffers.
        blank = Batch.of({table: recorder.result(x) for table, x in rotations.items()})
        given = recorder.result(inputs), replace(blank, layer_inputs=list(map(recorder.result, layer_inputs)))
        eager, self._mode = self._mode, recorder
        try:
            outputs = recorder.read(forward(*given))
        finally:
            self._mode = eager
        program = recorder.program()

        def replay(x: Tensor, batch: Batch) -> Tensor:
            rows = len(x)
            if rows > _CAPTURED_ROWS:
                return forward(x, batch)
            np.copyto(inputs[:rows], x.numpy())
            for table, rotation in rotations.items():
                np.copyto(rotation[:rows], batch.rotations[table].numpy())
            for buffer, values in zip(layer_inputs, batch.layer_inputs, strict=True):
                np.copyto(buffer[:rows], values.numpy())
            eager.run(program, rows, batch, self._adapted)
            return torch.from_numpy(outputs[:rows])

        return replay


def _state_floats(shape: StateShape) -> int:
    return (_native.DeltaShape(*shape) if isinstance(shape, DeltaShape) else shape).state_floats


def _vector(vector: Tensor | None) -> Array | None:
    return None if vector is None else vector.numpy()


def _norm_arguments(norm: Norm) -> tuple[Array, Array | None, float, bool]:
    return norm.weight.numpy(), _vector(norm.bias), norm.eps, norm.centered


def _optional_norm(norm: Norm | None) -> tuple[Array, Array | None, float, bool] | None:
    return None if norm is None else _norm_arguments(norm)


def _named(activation: Activation | None) -> _native.Activation:
    return _native.Activation[(activation or "none").upper()]


def _from_row(row: int, runs: Sequence[AdapterRows]) -> list[AdapterRows]:
    return [
        AdapterRows(max(0, first - row), length - max(0, row - first), adapter)
        for first, length, adapter in runs
        if first + length > row
    ]
