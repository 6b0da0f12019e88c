"""The two ways in which the CPU back end takes ops: it runs them at once, or records them for replay."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import resolve_name

# After torch, so that the kernels bind to the OpenMP runtime that torch has loaded.
from foveal.ops import _native
from foveal.ops.backend import AdapterRows, Batch, CaptureError
from foveal.ops.buffers import BufferPool

Array: TypeAlias = NDArray[Any]

_NOT_AN_OP = "A recorded function may only pass whole results from op to op, but this one {}."


class Eager:
    """Runs each op as it is called."""

    def __init__(self, kernels: _native.InstructionSet) -> None:
        self._kernels = kernels
        self.pool = BufferPool()

    def program(self) -> _native.Program:
        return _native.Program(self._kernels)

    def read(self, x: Tensor) -> Array:
        rows = x.numpy()
        return rows if rows.strides[1] == rows.itemsize else np.ascontiguousarray(rows)

    def new_rows(self, rows: int, width: int) -> Array:
        return self.pool.take(rows, width)

    def run(
        self,
        program: _native.Program,
        rows: int,
        batch: Batch | None = None,
        adapted: Sequence[AdapterRows] = (),
    ) -> None:
        sequences = None
        if batch:
            sequences = _native.Sequences(batch.starts, batch.counts, batch.pages, batch.spans, batch.states)
        runs = [(first, min(length, rows - first), own) for first, length, own in adapted if first < rows]
        program.run(rows, sequences, runs, torch.get_num_threads())

    def result(self, output: Array) -> Tensor:
        return torch.from_numpy(output)


class _Recorded(Tensor):
    """Rows that a replay will compute. Only their form is known now, so PyTorch may read nothing else."""

    buffer: Array

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "__len__", "dim", "size"):
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if not isinstance(result, Tensor):
                return result
        raise CaptureError(_NOT_AN_OP.format(f"uses PyTorch's {resolve_name(func) or func.__name__}"))


class Recorder(Eager):
    """Collects ops into one program, and reuses a buffer once `forward` has let go of it."""

    def __init__(self, kernels: _native.InstructionSet) -> None:
        super().__init__(kernels)
        self._program = _native.Program(kernels)
        self._free: dict[tuple[int, ...], list[Array]] = defaultdict(list)  # by shape

    def program(self) -> _native.Program:
        return self._program

    def read(self, x: Tensor) -> Array:
        if not isinstance(x, _Recorded):
            raise CaptureError(_NOT_AN_OP.format("gives an op rows that came from no other"))
        return x.buffer

    def new_rows(self, rows: int, width: int) -> Array:
        free = self._free[rows, width]
        return free.pop() if free else super().new_rows(rows, width)

    def run(self, *_: object, **__: object) -> None:
        """The rows, the batch and the adapters are those of each replay."""

    def result(self, output: Array) -> Tensor:
        tensor = torch.from_numpy(output).as_subclass(_Recorded)
        tensor.buffer = output
        weakref.finalize(tensor, self._free[output.shape].append, output)
        return tensor
