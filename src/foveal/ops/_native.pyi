import enum
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Norm: TypeAlias = tuple[_Array, _Array | None, float, bool]

PAGE_TOKENS: int
BAND_ROWS: int

class Activation(enum.Enum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4

class InstructionSet:
    @property
    def name(self) -> str: ...
    @property
    def columns(self) -> int: ...
    def multiplies_bytes_rightly(self) -> bool: ...
    def head_page_bytes(self, head_dim: int, /) -> int: ...

def supported_instruction_sets() -> list[InstructionSet]: ...
def measure_limits(kernels: InstructionSet, threads: int, /) -> tuple[float, float]: ...
def rotation(positions: _Array, frequencies: _Array, axes: _Array, output: _Array) -> None: ...

class Slabs: ...

class Matrix:
    @overload
    def __init__(self, parts: Sequence[Matrix]) -> None: ...
    @overload
    def __init__(
        self,
        kernels: InstructionSet,
        slabs: Slabs,
        outputs: int,
        inputs: int,
        bits: int,
        rotated: bool = False,
        code_run: int = 0,
    ) -> None: ...
    @staticmethod
    def bytes(
        kernels: InstructionSet,
        outputs: int,
        inputs: int,
        bits: int,
        rotated: bool = False,
        code_run: int = 0,
    ) -> int: ...
    def write_rows(self, first: int, rows: _Array, threads: int, /) -> None: ...
    def write_codes(
        self, first: int, codes: _Array, scales: _Array, offsets: _Array | None, threads: int
    ) -> None: ...
    def read_rows(self, indices: _Array, output: _Array) -> None: ...

class Sequences:
    def __init__(
        self,
        starts: Sequence[int],
        counts: Sequence[int],
        pages: Sequence[Sequence[int]],
        spans: Sequence[Sequence[tuple[int, int]]] = (),
        states: Sequence[tuple[int, Sequence[tuple[int, int]]]] = (),
    ) -> None: ...

class AttentionKind:
    def __init__(
        self,
        window: int,
        unrotated: int,
        adjacent_pairs: bool,
        gated: bool,
        shared: bool,
        keys_are_values: bool,
        sees_spans: bool,
    ) -> None: ...

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> None: ...
    @property
    def state_floats(self) -> int: ...

class Experts:
    def __init__(self, matrices: Sequence[tuple[Matrix, Matrix, Matrix]], /) -> None: ...

class Adapter:
    def __init__(
        self, updates: Sequence[tuple[int, Matrix, Matrix]], scales: Sequence[tuple[int, _Array]] = (), /
    ) -> None: ...

class Program:
    def __init__(self, kernels: InstructionSet, /) -> None: ...
    def norm(self, input: _Array, output: _Array, norm: _Norm) -> None: ...
    def linear(
        self,
        input: _Array,
        output: _Array,
        weight: Matrix,
        bias: _Array | None,
        norm: _Norm | None,
        activation: Activation,
        up: Matrix | None,
        up_bias: _Array | None,
        residual: _Array | None,
        site: int,
        up_site: int,
    ) -> None: ...
    def attention(
        self,
        query: _Array,
        key: _Array,
        value: _Array,
        output: _Array,
        heads: int,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        rotation: _Array | None,
    ) -> None: ...
    def paged_attention(
        self,
        qkv: _Array,
        output: _Array,
        cache: _Array,
        heads: int,
        kv_heads: int,
        rotation: _Array,
        query_norm: _Norm | None,
        key_norm: _Norm | None,
        value_norm: _Norm | None = None,
        kind: AttentionKind = ...,
    ) -> None: ...
    def rowwise(
        self,
        input: _Array,
        output: _Array,
        norm: _Norm | None,
        activation: Activation,
        factor: _Array | None,
        residual: _Array | None,
        scale: float,
        cap: float,
    ) -> None: ...
    def experts(
        self,
        input: _Array,
        output: _Array,
        scores: _Array,
        experts: Experts,
        chosen: int,
        norm: _Norm,
        activation: Activation,
        expert_scales: _Array | None,
        shared: _Array | None,
        residual: _Array | None,
    ) -> None: ...
    def gated_delta(
        self,
        input: _Array,
        steps: _Array,
        output: _Array,
        states: _Array,
        shape: DeltaShape,
        filter: _Array,
        rates: _Array,
        step_biases: _Array,
        norm: _Norm,
    ) -> None: ...
    def run(
        self,
        rows: int,
        sequences: Sequences | None,
        adapters: Sequence[tuple[int, int, Adapter]],
        threads: int,
    ) -> None: ...
